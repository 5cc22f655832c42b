#include "guest/network/datagrams.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/syscall.h>

#include <cstring>
#include <filesystem>
#include <set>
#include <sstream>

#include "core/address.h"
#include "core/error.h"
#include "core/text.h"
#include "guest/commands/namespaces.h"
#include "guest/copies/borrowed_thread.h"
#include "guest/files/files.h"
#include "guest/proc.h"

namespace sandpool::guest {
namespace {

/// In the scratch memory, where it follows an address or an option.
constexpr size_t kLengthAt = 32;

/// Those of TCP and of Unix. gVisor lists no datagram sockets for IPv6, so they are found among what is left.
std::set<std::string> other_sockets() {
  std::set<std::string> names;
  for (const auto& table : {std::pair("tcp", 9), {"tcp6", 9}, {"unix", 6}}) {
    for_each_line(cat("/proc/net/", table.first), [&](std::string_view line) {
      std::istringstream columns{std::string(line)};
      std::string inode;
      for (int column = 0; column <= table.second; ++column) columns >> inode;
      names.insert(cat("socket:[", inode, "]"));
    });
  }
  return names;
}

std::string name_of(pid_t process, long fd) { return link_target(cat("/proc/", process, "/fd/", fd)); }

/// One end of a socket, as a sockaddr of either family.
struct End {
  std::string bytes;

  sockaddr_in6 whole() const {
    sockaddr_in6 peer{};
    std::memcpy(&peer, bytes.data(), std::min(bytes.size(), sizeof peer));
    return peer;
  }
  sa_family_t family() const { return whole().sin6_family; }
  bool is_in(std::initializer_list<std::string_view> ranges) const {
    const sockaddr_in6 peer = whole();
    const Address address = Address::of(reinterpret_cast<const sockaddr&>(peer));
    return std::ranges::any_of(ranges,
                               [&](auto range) { return AddressRange::parse(range).value().contains(address); });
  }
  bool is_loopback() const { return is_in({"127.0.0.0/8", "::1"}); }
  bool is_anywhere() const { return is_in({"0.0.0.0", "::", "255.255.255.255", "224.0.0.0/4", "ff00::/8"}); }
};

void offer_room(BorrowedThread& thread) { thread.write_scratch(std::string(kLengthAt, '\0') + char{kLengthAt}); }

/// By getsockname or getpeername. Empty if it has none.
End end_of(BorrowedThread& thread, long system_call, int fd) {
  offer_room(thread);
  if (thread.call(system_call, fd, thread.scratch(), thread.scratch() + kLengthAt) < 0) return {};
  const std::string scratch = thread.read_scratch();
  return {scratch.substr(0, std::min<size_t>(scratch.at(kLengthAt), kLengthAt))};
}

bool carries_datagrams(BorrowedThread& thread, int fd) {
  offer_room(thread);
  return thread.call(SYS_getsockopt, fd, SOL_SOCKET, SO_TYPE, thread.scratch(), thread.scratch() + kLengthAt) == 0 &&
         thread.read_scratch().at(0) == SOCK_DGRAM;
}

long call_with(BorrowedThread& thread, long system_call, long fd, std::string_view address) {
  thread.write_scratch(address);
  return thread.call(system_call, fd, thread.scratch(), address.size());
}

/// No call takes an address back. The new socket has the same port, on every address.
void replace(BorrowedThread& thread, int fd, const End& own) {
  const long status = thread.call(SYS_fcntl, fd, F_GETFL);
  const long flags = thread.call(SYS_fcntl, fd, F_GETFD);
  const long fresh = thread.call(SYS_socket, own.family(), SOCK_DGRAM | (status & O_NONBLOCK));
  if (fresh < 0) throw Failure(errno_error("cannot replace a datagram socket", static_cast<int>(-fresh)));
  thread.call(SYS_dup3, fresh, fd, (flags & FD_CLOEXEC) != 0 ? O_CLOEXEC : 0);
  thread.call(SYS_close, fresh);
  std::string anywhere = own.bytes.substr(0, offsetof(sockaddr_in, sin_addr));
  anywhere.resize(own.bytes.size());
  call_with(thread, SYS_bind, fd, anywhere);
}

}  // namespace

bool Datagrams::disconnect() {
  const std::set<std::string> others = other_sockets();
  bool may_be_in_group = false;
  for (const pid_t process : other_processes()) {
    if (serves_a_namespace(process)) continue;  // its sockets are the agent's
    std::vector<Socket> sockets;
    std::error_code gone;
    for (const auto& entry : std::filesystem::directory_iterator(cat("/proc/", process, "/fd"), gone)) {
      const int fd = std::stoi(entry.path().filename());
      if (const std::string name = name_of(process, fd); name.starts_with("socket:") && !others.contains(name))
        sockets.push_back({process, fd, name});
    }
    if (sockets.empty()) continue;
    BorrowedThread thread(process);
    for (Socket& one : sockets) {
      const sa_family_t family = end_of(thread, SYS_getsockname, one.fd).family();
      if ((family != AF_INET && family != AF_INET6) || !carries_datagrams(thread, one.fd)) continue;
      may_be_in_group = true;
      const End peer = end_of(thread, SYS_getpeername, one.fd);
      const auto uses_interface = [&] {
        const End own = end_of(thread, SYS_getsockname, one.fd);
        return !own.is_loopback() && !own.is_anywhere();
      };
      if (!peer.bytes.empty() && (!peer.is_loopback() || uses_interface())) {
        call_with(thread, SYS_connect, one.fd, std::string(peer.bytes.size(), '\0'));  // the family AF_UNSPEC
        one.peer = peer.bytes;
      }
      if (uses_interface()) replace(thread, one.fd, end_of(thread, SYS_getsockname, one.fd));
      if (!one.peer.empty()) disconnected_.push_back({process, one.fd, name_of(process, one.fd), one.peer});
    }
  }
  return may_be_in_group;
}

void Datagrams::reconnect() {
  for (const Socket& one : std::exchange(disconnected_, {})) {
    if (name_of(one.process, one.fd) != one.name) continue;
    try {
      BorrowedThread thread(one.process);
      if (end_of(thread, SYS_getpeername, one.fd).bytes.empty()) call_with(thread, SYS_connect, one.fd, one.peer);
    } catch (const Failure&) {
      // Its program is told that it has no peer when it next sends.
    }
  }
}

}  // namespace sandpool::guest
