// QEMU's migration stream, as far as a checkpoint needs to know it.
#pragma once

#include <string>
#include <string_view>

namespace sandpool::vmm::qemu {

/// A migration of a clone would carry all of its memory, and a dump of its devices alone cannot be migrated in. This
/// gives the stream that the clone was restored from, with the dump's devices in place of its own. Throws Failure.
std::string with_devices(std::string_view stream, std::string_view dump);

}  // namespace sandpool::vmm::qemu
