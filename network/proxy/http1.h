// HTTP/1, with WebSockets. Each message is written anew, so the server finds the same requests as the checker did.
#pragma once

#include "network/proxy/checker.h"
#include "network/proxy/relay.h"

namespace sandpool::network::proxy {

/// The server has already got the first `passed` bytes of what the relay is about to be given. They hold no path.
std::unique_ptr<Relay> make_http1_relay(Outputs& out, Checker& checker, size_t passed = 0);

}  // namespace sandpool::network::proxy
