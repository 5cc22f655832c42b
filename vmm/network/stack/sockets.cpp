// libslirp makes its own sockets and has no hook for that. These take the place of the C library's functions, and get
// each socket from the daemon instead.
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "core/fd.h"
#include "vmm/network/questions.h"

namespace sandpool::vmm::network {
namespace {

/// By descriptor. A port of 0 means that it is still a stand-in.
std::array<Dial, kMostSockets> peers;

int fail_with(int error) {
  errno = error;
  return -1;
}

/// Makes `fd` a socket that is connected to `to`, unless it is one already.
int dial(int fd, const sockaddr& to) {
  Dial& peer = peers.at(fd);
  const Dial wanted{Address::of(to), ntohs(reinterpret_cast<const sockaddr_in&>(to).sin_port), peer.datagrams};
  if (peer.port != 0 && peer.port == wanted.port && peer.address == wanted.address) return 0;
  int error = 0;
  iovec part{&error, sizeof error};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr answer{.msg_iov = &part, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
  if (write(kDialFd, &wanted, sizeof wanted) < 0 || recvmsg(kDialFd, &answer, 0) != sizeof error) _exit(0);
  const cmsghdr* passed = CMSG_FIRSTHDR(&answer);
  if (passed == nullptr) return fail_with(error != 0 ? error : EMFILE);
  int number = -1;
  std::memcpy(&number, CMSG_DATA(passed), sizeof number);
  const Fd socket(number);
  peer = wanted;
  return dup2(socket.get(), fd) < 0 ? -1 : 0;
}

}  // namespace

extern "C" int socket(int /*domain*/, int type, int /*protocol*/) noexcept {
  Fd stand_in(eventfd(0, EFD_NONBLOCK));
  if (static_cast<size_t>(stand_in.get()) >= peers.size()) return fail_with(EMFILE);
  peers[stand_in.get()] = {.datagrams = (type & ~(SOCK_CLOEXEC | SOCK_NONBLOCK)) == SOCK_DGRAM};
  return stand_in.release();
}

extern "C" int connect(int fd, const sockaddr* addr, socklen_t /*len*/) {
  return dial(fd, *addr) < 0 ? -1 : fail_with(EINPROGRESS);
}

extern "C" ssize_t sendto(int fd, const void* buf, size_t n, int /*flags*/, const sockaddr* addr, socklen_t /*len*/) {
  return dial(fd, *addr) < 0 ? -1 : write(fd, buf, n);
}

}  // namespace sandpool::vmm::network
