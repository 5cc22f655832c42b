// The gVisor back end: no virtual machine, but a kernel of gVisor's own in an ordinary process.
#pragma once

#include "vmm/vmm.h"

namespace sandpool::vmm::gvisor {

std::unique_ptr<Backend> make_backend(const Config& config);

}  // namespace sandpool::vmm::gvisor
