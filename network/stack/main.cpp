// sandpool-net: one guest's network helper, which turns its packets into reads and writes on sockets, with libslirp.
//
// It has no network of its own. The daemon connects each socket, so a guest that takes this over reaches no more.
#include <arpa/inet.h>
#include <poll.h>
#include <slirp/libslirp.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <vector>

#include "core/error.h"
#include "core/fd.h"
#include "core/units.h"
#include "network/descriptors.h"
#include "network/stack/names.h"
#include "network/stack/sockets.h"
#include "protocol/ethernet.h"

namespace sandpool::network {
namespace {

constexpr std::array<std::pair<int, short>, 5> kPollEvents{{{SLIRP_POLL_IN, POLLIN},
                                                            {SLIRP_POLL_OUT, POLLOUT},
                                                            {SLIRP_POLL_PRI, POLLPRI},
                                                            {SLIRP_POLL_ERR, POLLERR},
                                                            {SLIRP_POLL_HUP, POLLHUP}}};

/// ARP, TCP, UDP, and IPv6's search for a neighbour. libslirp would make up the answer to a ping.
bool is_carried(std::string_view frame) {
  using namespace protocol::ethernet;
  if (const size_t icmp = find_payload(frame, IPPROTO_ICMPV6, 1)) return frame[icmp] == '\x87' || frame[icmp] == '\x88';
  return find_payload(frame, IPPROTO_TCP, 0) != 0 || find_payload(frame, IPPROTO_UDP, 0) != 0 ||
         (frame.size() > kHeader && read_16(frame, kHeader - 2) == 0x0806);
}

/// libslirp says "no route" of a datagram that it cannot send, which Linux keeps from the sender. "No such port" is a
/// refusal that a program sees at once.
std::string with_plain_refusal(std::string frame) {
  using namespace protocol::ethernet;
  if (const size_t icmp = find_payload(frame, IPPROTO_ICMP, 28);
      icmp != 0 && read_16(frame, icmp) == 0x0300 && frame[icmp + 17] == IPPROTO_UDP)
    replace_16(frame, icmp, 0x0303, icmp + 2);
  if (const size_t icmp = find_payload(frame, IPPROTO_ICMPV6, 48);
      icmp != 0 && read_16(frame, icmp) == 0x0100 && frame[icmp + 14] == IPPROTO_UDP)
    replace_16(frame, icmp, 0x0104, icmp + 2);
  return frame;
}

SlirpConfig link_settings() {
  namespace link = protocol::ethernet;
  SlirpConfig config{.version = 4, .in_enabled = true, .in6_enabled = true, .vprefix_len = link::kPrefix6};
  inet_pton(AF_INET, link::kNetwork, &config.vnetwork);
  config.vnetmask.s_addr = htonl(~0U << (32 - link::kPrefix));
  inet_pton(AF_INET, link::kRouter, &config.vhost);
  inet_pton(AF_INET6, link::kNetwork6, &config.vprefix_addr6);
  inet_pton(AF_INET6, link::kRouter6, &config.vhost6);
  config.if_mtu = config.if_mru = link::kMtu;
  config.disable_dns = config.disable_dhcp = true;
  return config;
}

class Stack {
 public:
  Stack() {
    // Its only timer is for router advertisements, which the guest does not need.
    static constexpr SlirpCb kCallbacks{
        .send_packet = [](const void* frame, size_t size, void* self) -> ssize_t {
          protocol::ethernet::append_packet(static_cast<Stack*>(self)->output_,
                                            with_plain_refusal({static_cast<const char*>(frame), size}));
          return static_cast<ssize_t>(size);
        },
        .guest_error = [](const char* /*text*/, void* /*self*/) {},
        .clock_get_ns =
            [](void* /*self*/) { return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count(); },
        .timer_new = [](SlirpTimerCb /*task*/, void* /*its own*/, void* self) { return self; },
        .timer_free = [](void* /*timer*/, void* /*self*/) {},
        .timer_mod = [](void* /*timer*/, int64_t /*when*/, void* /*self*/) {},
        .register_poll_fd = [](int /*fd*/, void* /*self*/) {},
        .unregister_poll_fd = [](int fd, void* /*self*/) { close_other_peers(fd); },
        .notify = [](void* /*self*/) {}};
    const SlirpConfig config = link_settings();
    slirp_ = slirp_new(&config, &kCallbacks, this);
    if (slirp_ == nullptr) throw Failure(Code::unsupported, "libslirp is too old; install 4.7 or later");
  }

  /// Returns false once the daemon has hung up.
  bool step() {
    watched_ = {{kFramesFd, POLLIN, 0}, {kLookupFd, POLLIN, 0}};
    uint32_t patience = INT32_MAX;
    slirp_pollfds_fill(slirp_, &patience, watch, this);
    const bool failed = poll_all_peers(watched_, static_cast<int>(patience)) < 0;
    slirp_pollfds_poll(slirp_, failed ? 1 : 0, events_of, this);
    if (watched_[1].revents != 0) {
      Found found;
      if (read(kLookupFd, &found, sizeof found) != sizeof found) return false;
      protocol::ethernet::append_packet(output_, names_.answer(found));
    }
    if (watched_[0].revents != 0) {
      const ssize_t got = read(kFramesFd, buffer_.data(), buffer_.size());
      if (got <= 0) return false;
      input_.append({buffer_.data(), static_cast<size_t>(got)});
      protocol::ethernet::take_packets(input_, [this](std::string_view frame) { receive(frame); });
    }
    try {
      write_all(kFramesFd, output_, "the guest");
    } catch (const Failure&) {
      return false;
    }
    output_.clear();
    return true;
  }

  /// Returns false if none will come. Meanwhile the host's kernel keeps the connections. The frames that were on their
  /// way are lost, as on any network.
  bool await_next_daemon() {
    constexpr std::array kReplaced{kFramesFd, kDialFd, kLookupFd};
    const std::vector<Fd> given = receive_with_descriptors(kHandoverFd, buffer_, 0).descriptors;
    if (given.size() != kReplaced.size()) return false;
    for (size_t i = 0; i < given.size(); ++i) check(dup2(given[i].get(), kReplaced.at(i)), "cannot take a socket");
    names_ = {};
    input_.clear();
    output_.clear();
    return true;
  }

 private:
  static int watch(int fd, int events, void* self) {
    std::vector<pollfd>& watched = static_cast<Stack*>(self)->watched_;
    pollfd& added = watched.emplace_back(pollfd{fd, 0, 0});
    for (const auto& [theirs, ours] : kPollEvents) {
      if ((events & theirs) != 0) added.events = static_cast<short>(added.events | ours);
    }
    return static_cast<int>(watched.size() - 1);
  }

  static int events_of(int index, void* self) {
    int events = 0;
    for (const auto& [theirs, ours] : kPollEvents)
      events |= (static_cast<Stack*>(self)->watched_[index].revents & ours) != 0 ? theirs : 0;
    return events;
  }

  void receive(std::string_view frame) {
    if (Names::is_query(frame)) {
      if (const auto lookup = names_.ask(frame)) check(write(kLookupFd, &*lookup, sizeof *lookup), "cannot ask");
    } else if (is_carried(frame)) {
      slirp_input(slirp_, reinterpret_cast<const uint8_t*>(frame.data()), static_cast<int>(frame.size()));
    }
  }

  Slirp* slirp_;
  Names names_;
  std::vector<pollfd> watched_;
  std::string buffer_ = std::string(128 * kKiB, '\0');
  ByteQueue input_;
  std::string output_;
};

}  // namespace
}  // namespace sandpool::network

int main() {
  int type = 0;
  socklen_t size = sizeof type;
  if (getsockopt(sandpool::network::kDialFd, SOL_SOCKET, SO_TYPE, &type, &size) < 0) {
    std::fputs("sandpool-net is a part of sandpoold. Do not run it by hand.\n", stderr);
    return 2;
  }
  std::signal(SIGPIPE, SIG_IGN);
  try {
    for (sandpool::network::Stack stack; stack.step() || stack.await_next_daemon();) {
    }
    return 0;
  } catch (const std::exception& exception) {
    std::fprintf(stderr, "%s\n", exception.what());
    return 1;
  }
}
