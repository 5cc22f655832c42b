#include "core/text.h"
#include "vmm/machine.h"
#include "vmm/qemu/backend.h"

namespace sandpool::vmm {

std::unique_ptr<Backend> make_backend(const Config& config) {
  if (config.backend == "auto" || config.backend == "qemu") return qemu::make_backend(config.qemu);
  throw Failure(Code::unsupported, cat("this version has no ", config.backend, " back end; use qemu or auto"));
}

}  // namespace sandpool::vmm
