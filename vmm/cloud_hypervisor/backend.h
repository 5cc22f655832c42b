// The Cloud Hypervisor back end.
#pragma once

#include "vmm/machine.h"

namespace sandpool::vmm::cloud_hypervisor {

std::unique_ptr<Backend> make_backend(const Config& config);

}  // namespace sandpool::vmm::cloud_hypervisor
