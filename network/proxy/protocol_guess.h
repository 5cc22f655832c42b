// Tells from a guest's first bytes whether any server could take them for TLS or for HTTP.
#pragma once

#include <string_view>

namespace sandpool::network::proxy {

enum class Guess {
  unsure,       ///< More bytes will tell. These say nothing to a web server yet, and another server may wait for them.
  unsure_http,  ///< More bytes will tell, and these already have a path in them.
  tls,
  http1,  ///< Perhaps only for a lenient server.
  http2,
  ssh,
  other,
};

Guess guess_protocol(std::string_view first_bytes);
/// A server of HTTP/2 may speak first.
bool is_http2_settings(std::string_view first_bytes);

}  // namespace sandpool::network::proxy
