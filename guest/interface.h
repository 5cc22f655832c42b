// The guest's one network interface, eth0: a TAP device whose other end is the agent.
#pragma once

#include <optional>

#include "core/fd.h"

namespace sandpool::guest {

/// With its addresses and routes. It lasts as long as the descriptor, which does not block. Throws Failure.
Fd make_interface();
/// Whether any socket has the interface's address, and that port. gVisor counts only those that a program has open.
bool interface_in_use(std::optional<uint16_t> port = {});

}  // namespace sandpool::guest
