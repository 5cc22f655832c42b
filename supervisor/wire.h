// Frames with descriptors on the supervisor's socket, for both of its ends. All of this blocks.
#pragma once

#include <map>
#include <memory>

#include "core/fd.h"
#include "protocol/frames.h"

namespace sandpool::supervisor {

class Wire {
 public:
  struct Message {
    protocol::Map fields;
    std::vector<Fd> files;
  };

  Wire() = default;
  explicit Wire(Fd socket) : socket_(std::move(socket)) {}

  /// False once the peer has gone or has not kept the time limit. Each call then throws `unavailable`.
  bool is_open() const { return static_cast<bool>(socket_); }
  int fd() const { return socket_.get(); }
  /// For each later call. 0 means none.
  void set_time_limit(Millis limit) const;

  void send(const protocol::Map& fields, std::span<const int> files = {});
  /// Throws `overloaded`, and stays open, if there was no room for the message's descriptors.
  Message receive();

 private:
  [[noreturn]] void give_up(int error);

  Fd socket_;
  protocol::FrameReader frames_;
};

using Files = std::map<std::string, std::shared_ptr<Fd>, std::less<>>;

/// Thousands of machines use the same few files, so one descriptor is kept for each.
class FileTable {
 public:
  Files add(const std::vector<std::string>& names, std::vector<Fd> files);

 private:
  std::map<std::pair<dev_t, ino_t>, std::weak_ptr<Fd>> known_;
  size_t tidy_at_ = 0;
};

}  // namespace sandpool::supervisor
