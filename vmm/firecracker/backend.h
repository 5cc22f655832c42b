// The Firecracker back end.
#pragma once

#include "vmm/vmm.h"

namespace sandpool::vmm::firecracker {

std::unique_ptr<Backend> make_backend(const Config& config);
/// Without its own files and /dev/kvm.
jail::Policy policy();

}  // namespace sandpool::vmm::firecracker
