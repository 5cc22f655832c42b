#include "io/unix_socket.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>

#include <cstring>

#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"

namespace sandpool::io {
namespace {

/// An address holds 107 bytes, so a longer path is reached through a descriptor of its folder.
class Address {
 public:
  explicit Address(std::string path) {
    if (path.size() >= sizeof address_.sun_path) {
      folder_ = open_file(parent_path(path), O_PATH | O_DIRECTORY);
      path = cat("/proc/self/fd/", folder_.get(), "/", base_name(path));
    }
    if (path.empty() || path.size() >= sizeof address_.sun_path) {
      throw Failure(Code::bad_request,
                    cat("a socket's file name needs 1 to 80 bytes, unlike ", quote(base_name(path))));
    }
    path.copy(address_.sun_path, path.size());
  }

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }

 private:
  sockaddr_un address_{.sun_family = AF_UNIX};
  Fd folder_;
};

Fd new_socket() { return Fd(check(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "cannot make a socket")); }

void set_send_timeout(int socket, std::chrono::microseconds limit) {
  const timeval time{limit.count() / 1'000'000, limit.count() % 1'000'000};
  check(setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &time, sizeof time), "cannot set a socket's timeout");
}

}  // namespace

Fd listen_at(const std::string& path, mode_t mode) {
  Fd listener = new_socket();
  // Linux gives the file the socket's own mode less the umask, so it is never more open than asked.
  check(fchmod(listener.get(), mode), "cannot set the mode of", path);
  check(bind(listener.get(), Address(path).get(), sizeof(sockaddr_un)), "cannot listen at", path);
  check(chmod(path.c_str(), mode), "cannot set the mode of", path);
  check(listen(listener.get(), SOMAXCONN), "cannot listen at", path);
  return listener;
}

Fd connect_to(const std::string& path, Millis patience) {
  Fd connection = new_socket();
  set_send_timeout(connection.get(), patience + std::chrono::microseconds(1));
  check(connect(connection.get(), Address(path).get(), sizeof(sockaddr_un)), "cannot connect to", path);
  set_send_timeout(connection.get(), {});
  return connection;
}

std::pair<Fd, Fd> socket_pair() {
  std::array<int, 2> ends{};
  check(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "cannot make a socket pair");
  return {Fd(ends[0]), Fd(ends[1])};
}

void send_with_fds(int socket, std::string_view bytes, std::span<const int> fds) {
  iovec part{const_cast<char*>(bytes.data()), bytes.size()};
  std::vector<char> control(fds.empty() ? 0 : CMSG_SPACE(fds.size_bytes()));
  const msghdr message{
      .msg_iov = &part, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
  if (cmsghdr* header = CMSG_FIRSTHDR(&message)) {
    *header = {.cmsg_len = CMSG_LEN(fds.size_bytes()), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(header), fds.data(), fds.size_bytes());
  }
  check(sendmsg(socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT), "cannot write to a helper");
}

uint32_t peer_uid(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  check(getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size), "cannot identify a socket's peer");
  return peer.uid;
}

}  // namespace sandpool::io
