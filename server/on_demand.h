// `sandpoold --on-demand`, which a client runs when it finds no daemon and was given no socket.
#pragma once

#include <filesystem>

#include "config/config.h"
#include "io/loop.h"

namespace sandpool::server {

/// Returns once a daemon answers at the default socket. If it had to start one, it says so on stderr. Throws Failure.
void start_on_demand(const Config& config);

/// Nobody knows the process id of such a daemon, so it looks for itself whether its configuration file has changed.
class FileWatch {
 public:
  FileWatch(io::Loop& loop, std::string path, std::function<void()> on_change);

 private:
  std::filesystem::file_time_type written() const;
  void look_later();

  io::Timer timer_;
  std::string path_;
  std::function<void()> on_change_;
  std::filesystem::file_time_type seen_ = written();
  std::filesystem::file_time_type reported_ = seen_;
};

}  // namespace sandpool::server
