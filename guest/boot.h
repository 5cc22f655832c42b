// PID 1's first duty: from the initramfs to a mounted, writable root.
#pragma once

#include "core/fd.h"

namespace sandpool::guest {

/// Returns the channel's port. Throws Failure.
Fd boot();

/// In bytes, from a line of /proc/meminfo such as "MemTotal".
uint64_t memory_figure(std::string_view name);

}  // namespace sandpool::guest
