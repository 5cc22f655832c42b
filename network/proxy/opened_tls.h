// TLS that is opened: one session with the guest, another with the server, and HTTP between them.
#pragma once

#include "network/proxy/checker.h"
#include "network/proxy/relay.h"

namespace sandpool::network::proxy {

/// For the checker's `opened_site`. The guest's hello is answered only once the server's certificate has been verified,
/// and with the one of its `protocols` that the server chose.
std::unique_ptr<Relay> open_tls(Outputs& out, Checker& checker, const std::vector<std::string>& protocols);

}  // namespace sandpool::network::proxy
