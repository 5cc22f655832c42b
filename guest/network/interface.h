// The guest's one network interface, eth0: a TAP device whose other end is the agent.
#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "core/fd.h"

namespace sandpool::guest {

/// With its addresses and routes. It lasts as long as the descriptor, which does not block. Throws Failure.
Fd make_interface();
/// Whether a program has a TCP socket open at that port of the interface.
bool port_is_open(uint16_t port);
/// Whether one is making a connection through the interface.
bool any_is_connecting();
/// The TCP sockets whose peer is at the interface's own address, by the names that /proc gives their descriptors.
std::set<std::string> sockets_to_own_address();

}  // namespace sandpool::guest
