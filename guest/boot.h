// PID 1's first duty: from the initramfs to a mounted, writable root.
#pragma once

#include "core/fd.h"

namespace sandpool::guest {

struct Devices {
  Fd port;
  Fd lane;
};

/// Returns the channel's port. Throws Failure.
Devices boot();

/// In bytes, from a line of /proc/meminfo such as "MemTotal".
uint64_t memory_figure(std::string_view name);

}  // namespace sandpool::guest
