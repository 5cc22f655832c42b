// How the helpers take the sockets that the daemon sends them.
#pragma once

#include <sys/socket.h>

#include <array>
#include <cstring>
#include <vector>

#include "core/fd.h"

namespace sandpool::network {

struct Received {
  ssize_t size = 0;  ///< As from `recv`.
  std::vector<Fd> descriptors;
};

/// One datagram, with up to four descriptors.
inline Received receive_with_descriptors(int socket, std::span<char> into, int flags) {
  iovec part{into.data(), into.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(4 * sizeof(int))> control{};
  msghdr message{.msg_iov = &part, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
  Received got{recvmsg(socket, &message, flags)};
  const cmsghdr* passed = got.size >= 0 ? CMSG_FIRSTHDR(&message) : nullptr;
  for (size_t at = 0; passed != nullptr && CMSG_LEN(at) < passed->cmsg_len; at += sizeof(int)) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(passed) + at, sizeof number);
    got.descriptors.emplace_back(number);
  }
  return got;
}

}  // namespace sandpool::network
