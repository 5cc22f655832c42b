#include "guest/network/connections.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include "core/fd.h"
#include "core/text.h"
#include "guest/network/interface.h"
#include "protocol/ethernet.h"

namespace sandpool::guest {
namespace {

using protocol::ethernet::as_16;
using protocol::ethernet::read_16;

// In a TCP header.
constexpr size_t kSequenceAt = 4;
constexpr size_t kAcknowledgedAt = 8;
constexpr size_t kFlagsAt = 12;
constexpr size_t kChecksumAt = 16;
constexpr size_t kMacSize = 6;
/// Twice as long as gVisor remembers a connection that both sides have closed.
constexpr Millis kRememberedFor = std::chrono::minutes(2);

uint32_t read_32(std::string_view bytes, size_t at) { return read_16(bytes, at) << 16 | read_16(bytes, at + 2); }
std::string as_32(uint32_t number) { return as_16(number >> 16) + as_16(number); }

std::string halves_swapped(std::string_view both) {
  return cat(both.substr(both.size() / 2), both.substr(0, both.size() / 2));
}

std::string internet_checksum(std::string_view bytes) {
  size_t sum = 0;
  for (size_t at = 0; at < bytes.size(); at += 2) sum += read_16(bytes, at);
  return as_16(0xffff - (sum % 0xffff == 0 ? 0xffff : sum % 0xffff));
}

/// One for IPv6 alone can have the port of a connection over IPv4. It answers every call with a reset.
Fd deaf_listener(uint16_t port) {
  Fd listener(socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  const sockaddr_in6 any{.sin6_family = AF_INET6, .sin6_port = htons(port)};
  const bool listens = setsockopt(listener.get(), IPPROTO_IPV6, IPV6_V6ONLY, &on, sizeof on) == 0 &&
                       bind(listener.get(), reinterpret_cast<const sockaddr*>(&any), sizeof any) == 0 &&
                       listen(listener.get(), 1) == 0 && shutdown(listener.get(), SHUT_RD) == 0;
  return listens ? std::move(listener) : Fd();
}

}  // namespace

Connections::Ends Connections::ends_of(std::string_view frame, size_t tcp, bool outbound) {
  using protocol::ethernet::kHeader;
  const bool four = read_16(frame, kHeader - 2) == 0x0800;
  const std::string_view addresses = four ? frame.substr(kHeader + 12, 8) : frame.substr(kHeader + 8, 32);
  const auto from = static_cast<uint16_t>(read_16(frame, tcp));
  const auto to = static_cast<uint16_t>(read_16(frame, tcp + 2));
  return outbound ? Ends{std::string(addresses), from, to} : Ends{halves_swapped(addresses), to, from};
}

void Connections::on_outbound(std::string_view frame) {
  const size_t tcp = protocol::ethernet::find_payload(frame, IPPROTO_TCP, sizeof(tcphdr));
  if (tcp == 0) return;
  const size_t flags = read_16(frame, tcp + kFlagsAt);
  if ((flags & TH_RST) != 0) return void(all_.erase(ends_of(frame, tcp, true)));
  if (all_.size() >= tidy_at_) forget_old();
  const auto [entry, is_new] = all_.try_emplace(ends_of(frame, tcp, true));
  Connection& connection = entry->second;
  const uint32_t sequence = read_32(frame, tcp + kSequenceAt);
  if (is_new || (flags & TH_SYN) != 0) connection = {.sent = sequence};
  const uint32_t end = sequence + (frame.size() - tcp - 4 * (flags >> 12)) + ((flags & (TH_SYN | TH_FIN)) != 0 ? 1 : 0);
  if (static_cast<int32_t>(end - connection.sent) > 0) connection.sent = end;  // unless it is sent again
  connection.link_header = frame.substr(0, protocol::ethernet::kHeader);
  connection.expected = read_32(frame, tcp + kAcknowledgedAt);
  connection.active = Clock::now();
  if ((flags & TH_FIN) != 0 && !std::exchange(connection.guest_closed, true))
    connection.guest_closed_first = !connection.peer_closed;
}

std::optional<std::string> Connections::on_inbound(std::string& frame) {
  const size_t tcp = protocol::ethernet::find_payload(frame, IPPROTO_TCP, sizeof(tcphdr));
  const size_t flags = tcp != 0 ? read_16(frame, tcp + kFlagsAt) : 0;
  const auto found = (flags & (TH_FIN | TH_RST)) != 0 ? all_.find(ends_of(frame, tcp, false)) : all_.end();
  if (found == all_.end()) return {};
  auto& [ends, connection] = *found;
  connection.peer_closed = true;
  connection.guest_closed = connection.guest_closed || (flags & TH_RST) != 0;
  connection.active = Clock::now();
  if ((flags & TH_FIN) == 0 || !connection.guest_closed_first || port_is_open(ends.own_port)) return {};
  protocol::ethernet::replace_16(frame, tcp + kFlagsAt, (flags & ~TH_FIN) | TH_RST, tcp + kChecksumAt);
  const uint32_t end = read_32(frame, tcp + kSequenceAt) + (frame.size() - tcp - 4 * (flags >> 12)) + 1;
  const Connection as_the_peer_has_it{frame.substr(0, protocol::ethernet::kHeader), end};
  return segment(ends_of(frame, tcp, true), as_the_peer_has_it, TH_ACK, connection.sent);
}

void Connections::forget_old() {
  std::erase_if(all_, [](const auto& one) {
    return one.second.guest_closed && one.second.peer_closed && elapsed(one.second.active) > kRememberedFor;
  });
  tidy_at_ = 2 * all_.size() + 64;
}

/// From the peer.
std::string Connections::segment(const Ends& ends, const Connection& connection, uint8_t flags, uint32_t sequence) {
  const std::string addresses = halves_swapped(ends.addresses);
  const std::string size = as_16(sizeof(tcphdr));
  std::string tcp = cat(as_16(ends.peer_port), as_16(ends.own_port), as_32(sequence), as_32(connection.sent),
                        as_16(sizeof(tcphdr) / 4 << 12 | flags), as_16(0), as_32(0));
  tcp.replace(kChecksumAt, 2, internet_checksum(cat(addresses, as_16(IPPROTO_TCP), size, tcp)));
  constexpr size_t kHops = 64;
  std::string ip = cat(as_32(6U << 28), size, as_16(IPPROTO_TCP << 8 | kHops), addresses);
  if (addresses.size() == 8) {
    ip = cat(as_16(0x4500), as_16(20 + sizeof(tcphdr)), as_32(0), as_16(kHops << 8 | IPPROTO_TCP), as_16(0), addresses);
    ip.replace(10, 2, internet_checksum(ip));
  }
  const std::string_view link = connection.link_header;
  return cat(halves_swapped(link.substr(0, 2 * kMacSize)), link.substr(2 * kMacSize), ip, tcp);
}

// A connection that is still there answers the probe with the sequence number that the next reset needs.
void Connections::send_resets(const Send& send) const {
  for (const auto& [ends, connection] : std::map(all_)) {
    send(segment(ends, connection, TH_RST | TH_ACK, connection.expected));
    send(segment(ends, connection, TH_ACK, connection.expected - 1));
  }
}

// gVisor gives a connection in TIME-WAIT up for a new call between the same ports, if anything listens there.
void Connections::cut_waits_short(const Send& send, const std::function<void()>& await_answers) const {
  std::map<uint16_t, Fd> listeners;
  for (const auto& [ends, connection] : std::map(all_)) {
    if (ends.addresses.size() != 8) continue;
    if (!listeners.contains(ends.own_port)) listeners[ends.own_port] = deaf_listener(ends.own_port);
    send(segment(ends, connection, TH_SYN, connection.expected + 1));
  }
  await_answers();
}

}  // namespace sandpool::guest
