// The Firecracker back end.
#pragma once

#include "vmm/machine.h"

namespace sandpool::vmm::firecracker {

std::unique_ptr<Backend> make_backend(const Config& config);

}  // namespace sandpool::vmm::firecracker
