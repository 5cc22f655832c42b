// Parts datagram sockets from the interface for as long as that is gone. gVisor saves one that uses the interface
// without complaint, and then crashes as it restores it.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace sandpool::guest {

/// Both steps need every process to be held.
class Datagrams {
 public:
  /// One that is connected through the interface is disconnected, and one that is bound to its address is replaced.
  /// Returns whether there is any that could still depend on it, by being in a multicast group. Throws Failure.
  bool disconnect();
  bool any_disconnected() const { return !disconnected_.empty(); }
  void reconnect();

 private:
  struct Socket {
    pid_t process;
    int fd;
    std::string name;  ///< As in /proc, where it is unique.
    std::string peer{};
  };

  std::vector<Socket> disconnected_;
};

}  // namespace sandpool::guest
