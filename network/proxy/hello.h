// Reads the start of a TLS connection, which is not encrypted.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/units.h"

namespace sandpool::network::proxy {

/// With the headers of its records.
inline constexpr size_t kLargestHello = 64 * kKiB;

struct ClientHello {
  size_t size = 0;   ///< Of its records.
  std::string name;  ///< As `host_name` gives it. Empty if it has none.
  bool hides_name = false;
  std::vector<std::string> protocols;
};

/// Nothing if it is not all there yet. Throws Failure if a server might read it in another way.
std::optional<ClientHello> read_client_hello(std::string_view records);
/// Whether the server asks for a second hello. Nothing if too few of its bytes are there.
std::optional<bool> asks_for_another_hello(std::string_view records);
/// With its header. Nothing if it is not all there.
std::optional<std::string_view> first_record(std::string_view records);

inline constexpr char kHandshakeRecord = 22;
/// A fatal alert, "access denied".
inline constexpr std::string_view kDeniedAlert{"\x15\x03\x03\x00\x02\x02\x31", 7};

}  // namespace sandpool::network::proxy
