// libslirp makes its own sockets and has no hook for that. These take the place of the C library's functions, and get
// each socket from the daemon instead.
//
// The daemon gives out only connected sockets, so that the rules hold for every datagram. libslirp has one descriptor
// for all the peers of a guest's UDP socket, so each peer's socket takes that descriptor's place when it is needed.
#include "network/stack/sockets.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bitset>
#include <cerrno>
#include <list>

#include "core/fd.h"
#include "network/descriptors.h"
#include "network/questions.h"
#include "protocol/ethernet.h"

namespace sandpool::network {
namespace {

/// By descriptor. A port of 0 means that it is still a stand-in.
std::array<Dial, kMostSockets> peers;
std::bitset<kMostSockets> leads_to_proxy;
/// The proxy has not yet said that the server has answered.
std::bitset<kMostSockets> awaits_proxy;

/// A socket for one of the other peers of the descriptor `owner`.
struct Waiting {
  int owner;
  Dial peer;
  Fd socket;
};

/// The rest of the descriptors are left for connections.
constexpr size_t kMostWaiting = kMostSockets / 2;
/// The one that has been out of use for longest comes first, and is the first to be closed.
std::list<Waiting> waiting;

bool is_same_peer(const Dial& one, const Dial& other) { return one.port == other.port && one.address == other.address; }

/// Puts `socket` in the place of `fd`, and keeps the socket that was there.
int replace(int fd, const Dial& peer, const Fd& socket) {
  if (peers.at(fd).port != 0) {
    if (waiting.size() == kMostWaiting) waiting.pop_front();
    if (Fd kept(fcntl(fd, F_DUPFD, 0)); kept) waiting.push_back({fd, peers[fd], std::move(kept)});
  }
  peers[fd] = peer;
  return dup2(socket.get(), fd) < 0 ? -1 : 0;
}

int bring_back(std::list<Waiting>::iterator one) {
  const Waiting taken = std::move(*one);
  waiting.erase(one);
  return replace(taken.owner, taken.peer, taken.socket);
}

int fail_with(int error) {
  errno = error;
  return -1;
}

/// By its long header, and a version of the IETF's, of Google's, of Meta's or of Microsoft's.
bool starts_quic(std::string_view datagram) {
  if (datagram.size() < 7 || (datagram[0] & 0x80) == 0) return false;
  const size_t high = protocol::ethernet::read_16(datagram, 1);
  const size_t low = protocol::ethernet::read_16(datagram, 3);
  return (high == 0 && low == 1) || (high == 0x6b33 && low == 0x43cf) || (high == 0x709a && low == 0x50c4) ||
         high == 0xff00 || high == 0x5130 || high == 0x5430 || high == 0xface || high == 0xabcd;
}

/// Makes `fd` a socket that is connected to `to`, unless it is one already.
int dial(int fd, const sockaddr& to, Dial::Kind kind) {
  const Dial wanted{Address::of(to), ntohs(reinterpret_cast<const sockaddr_in&>(to).sin_port), kind};
  const auto known = std::ranges::find_if(
      waiting, [&](const Waiting& one) { return one.owner == fd && is_same_peer(one.peer, wanted); });
  if (known != waiting.end() && bring_back(known) < 0) return -1;
  Dial& peer = peers.at(fd);
  const bool is_connected = peer.port != 0 && is_same_peer(peer, wanted);
  if (is_connected && (kind != Dial::quic || peer.kind == Dial::quic)) return 0;
  if (write(kDialFd, &wanted, sizeof wanted) < 0) return fail_with(ENETUNREACH);  // the daemon has gone
  int error = 0;
  const Received answer = receive_with_descriptors(kDialFd, {reinterpret_cast<char*>(&error), sizeof error}, 0);
  if (answer.size != sizeof error) return fail_with(ENETUNREACH);
  if (answer.descriptors.empty()) return fail_with(error > 0 ? error : EMFILE);
  leads_to_proxy[fd] = awaits_proxy[fd] = error == kThroughProxy;
  if (!is_connected) return replace(fd, wanted, answer.descriptors[0]);
  peer.kind = kind;
  return 0;
}

int poll_with_other_peers(std::vector<pollfd>& watched, int patience) {
  if (waiting.empty()) return poll(watched.data(), watched.size(), patience);
  const size_t given = watched.size();
  std::vector<size_t> index_of(kMostSockets, given);
  for (size_t i = 0; i < given; ++i) index_of.at(watched[i].fd) = i;
  std::vector<std::list<Waiting>::iterator> added;
  for (auto one = waiting.begin(); one != waiting.end(); ++one) {
    if (index_of[one->owner] == given) continue;
    watched.push_back({one->socket.get(), POLLIN, 0});
    added.push_back(one);
  }
  const int result = poll(watched.data(), watched.size(), patience);
  // libslirp reads one datagram from each descriptor. Peers take turns, as the one that is replaced goes to the back.
  std::bitset<kMostSockets> served;
  for (size_t i = 0; i < added.size(); ++i) {
    const int owner = added[i]->owner;
    if (watched[given + i].revents == 0 || served[owner]) continue;
    served[owner] = true;
    watched[index_of[owner]].revents = watched[given + i].revents;
    bring_back(added[i]);
  }
  watched.resize(given);
  return result;
}

}  // namespace

// libslirp waits until it can write, and then finds a failure by writing nothing.
int poll_all_peers(std::vector<pollfd>& watched, int patience) {
  for (pollfd& one : watched) {
    if (awaits_proxy[one.fd]) one.events = POLLIN;
  }
  const int result = poll_with_other_peers(watched, patience);
  for (pollfd& one : watched) {
    if (!awaits_proxy[one.fd] || one.revents == 0) continue;
    char ignored = 0;
    std::ignore = read(one.fd, &ignored, 1);
    awaits_proxy[one.fd] = false;
    one.revents = POLLOUT;
  }
  return result;
}

void close_other_peers(int fd) {
  std::erase_if(waiting, [fd](const Waiting& one) { return one.owner == fd; });
}

extern "C" int socket(int /*domain*/, int /*type*/, int /*protocol*/) noexcept {
  Fd stand_in(eventfd(0, EFD_NONBLOCK));
  if (static_cast<size_t>(stand_in.get()) >= peers.size()) return fail_with(EMFILE);
  peers[stand_in.get()] = {};
  leads_to_proxy[stand_in.get()] = awaits_proxy[stand_in.get()] = false;
  return stand_in.release();
}

extern "C" int connect(int fd, const sockaddr* addr, socklen_t /*len*/) {
  return dial(fd, *addr, Dial::stream) < 0 ? -1 : fail_with(EINPROGRESS);
}

extern "C" ssize_t sendto(int fd, const void* buf, size_t n, int /*flags*/, const sockaddr* addr, socklen_t /*len*/) {
  const Dial::Kind kind = starts_quic({static_cast<const char*>(buf), n}) ? Dial::quic : Dial::datagrams;
  return dial(fd, *addr, kind) < 0 ? -1 : write(fd, buf, n);
}

// At the end of a connection's input, this is how libslirp tells a reset from an orderly end.
extern "C" int getpeername(int fd, sockaddr* addr, socklen_t* len) noexcept {
  if (!leads_to_proxy[fd]) return static_cast<int>(syscall(SYS_getpeername, fd, addr, len));
  pollfd hangup{fd, 0, 0};
  return poll(&hangup, 1, 0) > 0 ? fail_with(ENOTCONN) : 0;
}

// A guest knows the host's loopback by the router's address. libslirp puts that in only if it is the latest peer.
extern "C" ssize_t recvfrom(int fd, void* buf, size_t n, int flags, sockaddr* addr, socklen_t* addr_len) {
  const ssize_t got = syscall(SYS_recvfrom, fd, buf, n, flags, addr, addr_len);
  if (got < 0 || addr == nullptr) return got;
  if (auto* from = reinterpret_cast<sockaddr_in*>(addr);
      addr->sa_family == AF_INET && from->sin_addr.s_addr == htonl(INADDR_LOOPBACK))
    inet_pton(AF_INET, protocol::ethernet::kRouter, &from->sin_addr);
  if (auto* from = reinterpret_cast<sockaddr_in6*>(addr);
      addr->sa_family == AF_INET6 && IN6_IS_ADDR_LOOPBACK(&from->sin6_addr))
    inet_pton(AF_INET6, protocol::ethernet::kRouter6, &from->sin6_addr);
  return got;
}

}  // namespace sandpool::network
