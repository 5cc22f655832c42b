// Carries the connections that come to a listener on the host to a port of a sandbox.
#pragma once

#include "client/client.h"

namespace sandpool {

/// Later ones wait in the listener's backlog.
inline constexpr size_t kMostForwarded = 256;

/// On 127.0.0.1. Port 0 means any that is free. Also gives the port that it has.
std::pair<Fd, uint16_t> listen_on_loopback(uint16_t port);

/// Runs until `stop_fd` is readable, and tells `on_error` why any one connection fails. Throws Failure if the sandbox
/// or the daemon has gone.
void forward_port(Client& client, const std::string& sandbox, uint16_t port, const Fd& listener, int stop_fd,
                  const std::function<void(const Error&)>& on_error);

}  // namespace sandpool
