// Facts about the host that decide how guests run, and whether a snapshot still fits.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace sandpool::io {

bool has_hardware_virtualisation(std::string_view cpuinfo);
/// Empty if this process can create a KVM machine; otherwise the cause and its remedy.
std::string kvm_problem();
/// Likewise for setting up an io_uring.
std::string io_uring_problem();
/// Likewise for making a user namespace, and using its rights.
std::string namespace_problem();
/// What to change on a host that refuses those.
std::string namespace_remedy();
/// The first two numbers of the kernel's version.
std::string kernel_series();
/// The processor's model and features.
std::string cpu_identity();
/// Takes 20 ms.
uint64_t measure_tsc_khz();

/// Of a setting that sandpool runs with either way, but less safely or more slowly with the wrong one.
struct Advice {
  std::string_view setting;
  bool followed = true;
  std::string detail;
};

/// On `smt`, `ksm` and, if guests run on KVM, `favordynmods`. It reads /proc and /sys below `root`.
std::vector<Advice> host_advice(bool uses_kvm, const std::string& root = "");

}  // namespace sandpool::io
