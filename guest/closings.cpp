#include "guest/closings.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>

#include "guest/interface.h"
#include "protocol/ethernet.h"

namespace sandpool::guest {
namespace {
// In a TCP header.
constexpr size_t kFlagsAt = 12;
constexpr size_t kChecksumAt = 16;
}  // namespace

void Closings::on_outbound(std::string_view frame) {
  using namespace protocol::ethernet;
  if (const size_t tcp = find_payload(frame, IPPROTO_TCP, sizeof(tcphdr)))
    note(read_16(frame, tcp), read_16(frame, tcp + kFlagsAt), true);
}

void Closings::on_inbound(std::string& frame) {
  using namespace protocol::ethernet;
  const size_t tcp = find_payload(frame, IPPROTO_TCP, sizeof(tcphdr));
  if (tcp == 0) return;
  const auto port = static_cast<uint16_t>(read_16(frame, tcp + 2));
  const size_t flags = read_16(frame, tcp + kFlagsAt);
  const auto closed = half_closed_.find(port);
  if ((flags & TH_FIN) != 0 && closed != half_closed_.end() && closed->second && !interface_in_use(port))
    replace_16(frame, tcp + kFlagsAt, (flags & ~TH_FIN) | TH_RST, tcp + kChecksumAt);
  note(port, read_16(frame, tcp + kFlagsAt), false);
}

void Closings::note(uint16_t port, size_t flags, bool by_guest) {
  const bool ends = (flags & TH_FIN) != 0 && half_closed_.try_emplace(port, by_guest).first->second != by_guest;
  if (ends || (flags & (TH_RST | TH_SYN)) != 0) half_closed_.erase(port);
}

bool Closings::under_way() const {
  return std::ranges::any_of(half_closed_, [](const auto& one) { return one.second; });
}

}  // namespace sandpool::guest
