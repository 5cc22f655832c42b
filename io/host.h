// Facts about the host that decide how guests run, and whether a snapshot still fits.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace sandpool::io {

bool has_hardware_virtualisation(std::string_view cpuinfo);
/// Empty if this process can create a KVM machine; otherwise the cause and its remedy.
std::string kvm_problem();
/// Likewise for setting up an io_uring.
std::string io_uring_problem();
/// Likewise for making a user namespace, and using its rights.
std::string namespace_problem();
/// The processor's model and features.
std::string cpu_identity();
/// Takes 20 ms.
uint64_t measure_tsc_khz();

}  // namespace sandpool::io
