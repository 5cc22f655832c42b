#include "network/stack/names.h"

#include <netinet/in.h>
#include <resolv.h>

#include <algorithm>

#include "core/text.h"
#include "protocol/ethernet.h"

namespace sandpool::network {
namespace {

namespace ethernet = protocol::ethernet;
using ethernet::as_16;
using ethernet::read_16;

// Where each header starts, in an IPv4 packet with no options.
constexpr size_t kIp = ethernet::kHeader;
constexpr size_t kUdp = kIp + 20;
constexpr size_t kDns = kUdp + 8;
constexpr size_t kQuestion = kDns + NS_HFIXEDSZ;
constexpr size_t kSecondsToLive = 30;

const Address& router() {
  static const Address address = Address::parse(ethernet::kRouter).value();
  return address;
}

std::string record_for(Address address) {
  if (address.text() == "127.0.0.1") address = router();
  const std::string_view bytes = address.wire();
  return cat(as_16(0xc000 | NS_HFIXEDSZ), as_16(address.is_v4() ? ns_t_a : ns_t_aaaa), as_16(ns_c_in), as_16(0),
             as_16(kSecondsToLive), as_16(bytes.size()), bytes);
}

/// The query's headers, turned round. UDP over IPv4 needs no checksum.
std::string frame_back(std::string_view query, const std::string& message) {
  const auto swapped = [&](size_t at, size_t size) {
    return cat(query.substr(at + size, size), query.substr(at, size));
  };
  std::string ip = cat(as_16(0x4500), as_16(kDns - kIp + message.size()), as_16(0), as_16(0),
                       as_16(64 << 8 | IPPROTO_UDP), as_16(0), swapped(kIp + 12, 4));
  size_t sum = 0;
  for (size_t at = 0; at < ip.size(); at += 2) sum += read_16(ip, at);
  ip.replace(10, 2, as_16(0xffff - sum % 0xffff));
  return cat(swapped(0, 6), query.substr(12, 2), ip, swapped(kUdp, 2), as_16(kDns - kUdp + message.size()), as_16(0),
             message);
}

}  // namespace

bool Names::is_query(std::string_view frame) {
  return frame.size() >= kQuestion && read_16(frame, kIp - 2) == 0x0800 && frame[kIp] == 0x45 &&
         frame[kIp + 9] == IPPROTO_UDP && frame.substr(kIp + 16, 4) == router().wire() &&
         read_16(frame, kUdp + 2) == NS_DEFAULTPORT;
}

std::optional<Lookup> Names::ask(std::string_view frame) {
  const auto* bytes = reinterpret_cast<const unsigned char*>(frame.data());
  Lookup lookup{++last_id_};
  const int length =
      dn_expand(bytes + kDns, bytes + frame.size(), bytes + kQuestion, lookup.name.data(), lookup.name.size());
  const size_t end = kQuestion + length + NS_QFIXEDSZ;
  const bool plain = (read_16(frame, kDns + 2) & 0xf800) == 0 && read_16(frame, kDns + 4) == 1;
  if (!plain || length <= 0 || end > frame.size() || open_.size() == kMostLookups) return {};
  const size_t type = read_16(frame, end - NS_QFIXEDSZ);
  lookup.version = type == ns_t_a ? 4 : type == ns_t_aaaa ? 6 : 0;
  open_[lookup.id] = frame.substr(0, end);
  return lookup;
}

std::string Names::answer(const Found& found) {
  const auto asked = open_.extract(found.id);
  if (!asked) return {};
  const std::string& query = asked.mapped();
  constexpr size_t kRecursiveAnswer = 0x8180;
  std::string message = cat(query.substr(kDns, 2), as_16(kRecursiveAnswer | found.outcome), as_16(1),
                            as_16(found.count), as_16(0), as_16(0), query.substr(kQuestion));
  for (size_t i = 0; i < found.count; ++i) message += record_for(found.addresses.at(i));
  return frame_back(query, message);
}

}  // namespace sandpool::network
