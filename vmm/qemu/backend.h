// The QEMU microvm back end, on KVM or emulated.
#pragma once

#include "vmm/vmm.h"

namespace sandpool::vmm::qemu {

/// As `find_vmm`.
Program find_qemu(const Config& config);
std::unique_ptr<Backend> make_backend(const Config& config);
/// Without its own files and /dev/kvm.
jail::Policy policy(bool kvm);

}  // namespace sandpool::vmm::qemu
