// The daemon's socket file, from taking its place to removing it.
#pragma once

#include <optional>

#include "io/files.h"
#include "io/loop.h"

namespace sandpool::server {

class Listener {
 public:
  /// Replaces a socket that a dead daemon left. Throws Failure for a live one, and for any other kind of file.
  /// A `given` socket is used instead. Unless this `owns_given`, its file stays its maker's, so that clients queue
  /// there through a restart.
  Listener(io::Loop& loop, Fd given, bool owns_given, std::string path, mode_t mode, std::function<void(Fd)> on_client);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  /// Clients wait meanwhile.
  void stop_accepting();
  void accept_again() { watch(); }
  Fd share() const { return io::duplicate(socket_); }
  bool owns_file() const { return inode_.has_value(); }

 private:
  void watch();
  void accept_clients();

  io::Loop& loop_;
  std::string path_;
  std::function<void(Fd)> on_client_;
  Fd socket_;
  std::optional<ino_t> inode_;
  std::optional<io::Watch> watch_;
  io::Timer rest_;
};

}  // namespace sandpool::server
