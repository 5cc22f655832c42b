// Reports sockets whose peer has closed both directions.
//
// A read cannot tell a peer that has gone from one that only stopped sending, and a poll on io_uring fires for both.
// An epoll entry that asks for no events fires for the first alone.
#pragma once

#include "io/loop.h"

namespace sandpool::io {

class Hangups {
 public:
  Hangups(Loop& loop, std::function<void(uint64_t key)> on_hangup);

  /// Reports `key` at most once, and perhaps after its owner has let go of the socket.
  void add(int socket, uint64_t key);

 private:
  void report();

  std::function<void(uint64_t)> on_hangup_;
  Watch epoll_;
};

}  // namespace sandpool::io
