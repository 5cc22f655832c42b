// The agent's end of the channel. All frames sent in one turn of the loop leave in one write.
#pragma once

#include "guest/events.h"
#include "protocol/frames.h"
#include "protocol/link.h"

namespace sandpool::guest {

class Port {
 public:
  struct Events {
    std::function<void(protocol::Map)> on_frame;
    /// The machine was restored, or the daemon is a new one: no call from before has a caller any more.
    Callback on_new_epoch;
    /// No longer congested.
    Callback on_relief;
  };

  /// If it `listens`, each connection that it accepts replaces the last.
  Port(Fd device, bool listens, Events events);

  void send(const protocol::Map& frame);
  /// Does not wait for the end of this turn.
  void write_now();
  /// Without it, each frame is a write of its own.
  void set_batching(bool batching) { batching_ = batching; }
  bool batching() const { return batching_; }
  /// Producers of bulk data pause while this holds, which bounds the agent's memory however many there are.
  bool congested() const;
  /// Positions in what was sent: its end, and how far the daemon is known to have it.
  uint64_t sent() const { return link_.acknowledged() + link_.held(); }
  uint64_t delivered() const { return link_.acknowledged(); }

 private:
  void accept_connection();
  void attach(Fd stream);
  void read_some();
  void schedule_flush();
  void flush();
  void on_cut();

  Events events_;
  protocol::Link link_{protocol::Link::Role::guest};
  protocol::FrameReader frames_;
  std::string input_;
  std::string encoded_;
  std::string wire_;
  size_t written_ = 0;
  bool batching_ = true;
  bool flush_due_ = false;
  bool resting_ = false;
  bool was_congested_ = false;
  std::optional<Poll> listener_;
  std::optional<Poll> poll_;
  Timer retry_;
};

}  // namespace sandpool::guest
