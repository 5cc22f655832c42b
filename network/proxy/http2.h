// HTTP/2 at both ends, with nghttp2. Each stream is checked by itself, and is slowed only by its own reader.
#pragma once

#include "network/proxy/checker.h"
#include "network/proxy/relay.h"

namespace sandpool::network::proxy {

/// The server has already got the first `passed` bytes of what the relay is about to be given. They hold no path.
std::unique_ptr<Relay> make_http2_relay(Outputs& out, Checker& checker, size_t passed = 0);

}  // namespace sandpool::network::proxy
