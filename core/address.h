// IP addresses, ranges of them, and which of them are not the public internet.
#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>

namespace sandpool {

/// An IPv4 address is held in its IPv6-mapped form, so that neither spelling gets past a rule for the other.
struct Address {
  std::array<uint8_t, 16> bytes{};

  static std::optional<Address> parse(std::string_view text);
  /// Of a sockaddr_in or a sockaddr_in6.
  static Address of(const sockaddr& socket);
  sockaddr_storage with_port(uint16_t port) const;

  bool is_v4() const;
  /// 4 or 16 bytes, as in a packet.
  std::string_view wire() const;
  std::string text() const;

  bool operator==(const Address&) const = default;
  bool operator<(const Address& other) const { return bytes < other.bytes; }
};

struct AddressRange {
  Address base;
  unsigned bits = 128;  ///< Of the 128.

  /// "192.0.2.0/24", or a single address. No range has addresses of both versions.
  static std::optional<AddressRange> parse(std::string_view text);
  bool contains(const Address& address) const;
  bool contains(const AddressRange& other) const { return other.bits >= bits && contains(other.base); }
};

/// Whether all of it is loopback, private, link-local, a cloud's metadata service, or otherwise set aside.
bool is_closed(const AddressRange& range);

}  // namespace sandpool
