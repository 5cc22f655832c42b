// A client of QEMU's control protocol, as far as saving and restoring need it.
#pragma once

#include <deque>
#include <nlohmann/json_fwd.hpp>

#include "io/stream.h"
#include "io/task.h"

namespace sandpool::vmm::qemu {

class Qmp {
 public:
  struct Events {
    /// Such as ("RESUME", "") or ("MIGRATION", "completed").
    std::function<void(std::string_view event, std::string_view status)> on_event;
    /// QEMU refused a command, or said something unreadable.
    std::function<void(std::string)> on_error;
  };

  enum class Start {
    fresh,
    negotiated,     ///< A forked QEMU's.
    in_the_middle,  ///< Of an earlier client's conversation, whose answers and events are skipped.
  };

  /// Neither callback may destroy the client.
  Qmp(io::Loop& loop, Fd socket, Events events, Start start);

  /// Commands run in order. A refusal of one that is only sent goes to `on_error`.
  void send(std::string_view command, const nlohmann::json& arguments);
  io::Task<> call(std::string_view command, const nlohmann::json& arguments);
  /// Hands QEMU a descriptor under `name`. No earlier command may be waiting to be written.
  void pass_fd(std::string_view name, int fd);
  /// Likewise. QEMU can then open the file, in the descriptor's own mode, by `path_of(set)`, and needs no root for
  /// that.
  void pass_file(int set, int fd);
  static std::string path_of(int set);

 private:
  void receive(std::string_view bytes);
  void handle(std::string_view line);
  void pace(size_t cost);

  io::Loop& loop_;
  Events events_;
  int socket_;
  io::Stream stream_;
  std::string partial_line_;
  std::string awaited_mark_;  ///< All before the line that has this was for an earlier client.
  TimePoint paid_until_;
  io::Timer rest_;
  std::deque<std::optional<io::Promise<>>> unanswered_;
};

}  // namespace sandpool::vmm::qemu
