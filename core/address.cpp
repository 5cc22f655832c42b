#include "core/address.h"

#include <arpa/inet.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <vector>

#include "core/text.h"

namespace sandpool {
namespace {

constexpr std::array<uint8_t, 12> kMapped{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
constexpr unsigned kMappedBits = 8 * kMapped.size();

// IPv6 is public only in 2000::/3, which leaves out the prefixes that translate to IPv4, but for Teredo's and 6to4's.
constexpr std::string_view kClosed =
    "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 "
    "192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 "
    "::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 2002::/16 3fff::/20";

Address from_v4(const in_addr& four) {
  Address address;
  std::ranges::copy(kMapped, address.bytes.begin());
  std::memcpy(&address.bytes[kMapped.size()], &four, sizeof four);
  return address;
}

}  // namespace

std::optional<Address> Address::parse(std::string_view text) {
  const std::string whole(text);
  if (in_addr four{}; inet_pton(AF_INET, whole.c_str(), &four) == 1) return from_v4(four);
  Address address;
  return inet_pton(AF_INET6, whole.c_str(), address.bytes.data()) == 1 ? std::optional(address) : std::nullopt;
}

Address Address::of(const sockaddr& socket) {
  if (socket.sa_family == AF_INET) return from_v4(reinterpret_cast<const sockaddr_in&>(socket).sin_addr);
  Address address;
  std::memcpy(address.bytes.data(), &reinterpret_cast<const sockaddr_in6&>(socket).sin6_addr, address.bytes.size());
  return address;
}

sockaddr_storage Address::with_port(uint16_t port) const {
  sockaddr_in four{.sin_family = AF_INET, .sin_port = htons(port)};
  sockaddr_in6 six{.sin6_family = AF_INET6, .sin6_port = htons(port)};
  std::memcpy(&four.sin_addr, &bytes[kMapped.size()], sizeof four.sin_addr);
  std::memcpy(&six.sin6_addr, bytes.data(), bytes.size());
  sockaddr_storage either{};
  is_v4() ? std::memcpy(&either, &four, sizeof four) : std::memcpy(&either, &six, sizeof six);
  return either;
}

bool Address::is_v4() const { return std::equal(kMapped.begin(), kMapped.end(), bytes.begin()); }

std::string_view Address::wire() const {
  return std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size())
      .substr(is_v4() ? kMapped.size() : 0);
}

std::string Address::text() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return inet_ntop(is_v4() ? AF_INET : AF_INET6, wire().data(), text.data(), text.size());
}

std::optional<AddressRange> AddressRange::parse(std::string_view text) {
  const size_t slash = text.find('/');
  const auto base = Address::parse(text.substr(0, slash));
  if (!base) return {};
  if (slash == std::string_view::npos) return AddressRange{*base};
  uint8_t given = 0;
  const auto read = std::from_chars(text.begin() + slash + 1, text.end(), given);
  const unsigned bits = given + (text.find(':') == std::string_view::npos ? kMappedBits : 0);
  if (read.ec != std::errc() || read.ptr != text.end() || bits > 128 || (base->is_v4() && bits < kMappedBits))
    return {};
  return AddressRange{*base, bits};
}

bool AddressRange::contains(const Address& address) const {
  if (address.is_v4() != base.is_v4()) return false;
  for (unsigned bit = 0; bit < bits; bit += 8) {
    if (((address.bytes.at(bit / 8) ^ base.bytes.at(bit / 8)) >> (8 - std::min(bits - bit, 8U))) != 0) return false;
  }
  return true;
}

bool is_closed(const AddressRange& range) {
  static const auto closed = [] {
    std::vector<AddressRange> all;
    for (const std::string_view text : split(kClosed, ' ')) all.push_back(AddressRange::parse(text).value());
    return all;
  }();
  return std::ranges::any_of(closed, [&](const AddressRange& one) { return one.contains(range); });
}

}  // namespace sandpool
