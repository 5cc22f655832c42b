// A connected socket on the loop. All that is written in one turn of the loop leaves in one write.
#pragma once

#include "io/loop.h"

namespace sandpool::io {

class Stream {
 public:
  struct Events {
    std::function<void(std::string_view)> on_data;
    /// The peer will send no more. It may still be reading.
    Callback on_end;
    /// A write failed, so output is dropped from now on. What the peer had sent is still delivered.
    Callback on_broken;
    /// Some output has left. Optional.
    Callback on_written;
    /// A write is about to start: the last chance to add to it. Optional.
    std::function<void(std::string&)> gather;
  };

  Stream(Loop& loop, Fd socket, Events events);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  /// Drops output that has not left.
  ~Stream();

  /// Append to this. Asking for it schedules the write.
  std::string& output();
  size_t backlog() const;
  /// One read that is under way may still be delivered after a pause.
  void pause_reading(bool paused);
  /// The peer's later writes fail. What it has sent is still delivered, and then comes `on_end`.
  void refuse_input();

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace sandpool::io
