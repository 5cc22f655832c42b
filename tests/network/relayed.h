// One connection through the proxy's logic, with a test as both the guest and the server.
#pragma once

#include "network/proxy/session.h"

namespace sandpool::testing {

inline std::string big_endian(size_t number, size_t bytes) {
  std::string text;
  while (bytes-- > 0) text += static_cast<char>(number >> 8 * bytes);
  return text;
}

inline std::string with_length(size_t bytes, std::string_view text) {
  return cat(big_endian(text.size(), bytes), text);
}
inline std::string tls_extension(size_t type, std::string_view data) {
  return big_endian(type, 2) + with_length(2, data);
}
inline std::string server_name(std::string_view name) {
  return tls_extension(0, with_length(2, '\0' + with_length(2, name)));
}

inline std::string in_records(std::string_view message, size_t most = 16384) {
  std::string records;
  for (size_t at = 0; at < message.size(); at += most)
    records += "\x16\x03\x03" + with_length(2, message.substr(at, most));
  return records;
}

/// With no record around it.
inline std::string client_hello(std::string_view extensions) {
  return '\1' + with_length(3, cat("\x03\x03", std::string(32, 'r'), with_length(1, ""), with_length(2, "\x13\x01"),
                                   with_length(1, "c"), with_length(2, extensions)));
}

/// The records with which a server asks for a second hello.
inline std::string retry_request() {
  return in_records('\2' +
                    with_length(3,
                                "\x03\x03\xcf\x21\xad\x74\xe5\x9a\x61\x11\xbe\x1d\x8c\x02\x1e\x65\xb8\x91\xc2\xa2"
                                "\x11\x16\x7a\xbb\x8c\x5e\x07\x9e\x09\xe2\xc8\xa8\x33\x9c"));
}

/// It leads to an address of site.test, for which the sandbox has a secret over plain HTTP if one is given.
struct Relayed {
  explicit Relayed(uint64_t port, std::vector<network::AllowedSite> sites = {{"site.test"}},
                   const std::string& secret = "")
      : session(out, sandbox, {"11.0.0.2", "11.0.0.2", port, {"site.test"}, std::move(sites)}) {
    if (!secret.empty()) sandbox.configure({"", {{"KEY", "PLACEHOLDER", secret, {{"site.test", port, true}}}}});
  }

  // Each gives what the other end gets. The bytes arrive in pieces of that size.
  std::string guest_says(std::string_view bytes, size_t piece = SIZE_MAX) {
    for (size_t at = 0; at < bytes.size(); at += piece) session.from_guest(bytes.substr(at, piece));
    return take(out.to_server);
  }
  std::string server_says(std::string_view bytes, size_t piece = SIZE_MAX) {
    for (size_t at = 0; at < bytes.size(); at += piece) session.from_server(bytes.substr(at, piece));
    return take(out.to_guest);
  }

  static std::string take(network::proxy::Direction& direction) {
    std::string bytes(direction.bytes.view());
    direction.bytes.clear();
    return bytes;
  }
  std::string refusals() const {
    std::string all;
    for (const network::ProxyReport& report : sandbox.reports)
      all += report.why ? cat(report.target, ": ", *report.why, "\n") : "";
    return all;
  }

  network::proxy::SandboxState sandbox;
  network::proxy::Outputs out;
  network::proxy::Session session;
};

}  // namespace sandpool::testing
