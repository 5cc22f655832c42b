// The daemon's end of a sandbox's channel: frames over a link over a connection that it reopens when it is cut.
#pragma once

#include <list>
#include <optional>

#include "core/lifetime.h"
#include "io/stream.h"
#include "protocol/frames.h"
#include "protocol/link.h"

namespace sandpool::channel {

class Channel {
 public:
  struct Events {
    /// Opens a new connection to the guest. If it throws Failure, the channel tries again, until it is destroyed.
    std::function<Fd()> connect;
    /// May throw Failure to reject the frame, which ends the channel.
    std::function<void(protocol::Map)> on_frame;
    /// The guest broke the protocol. Nothing follows.
    std::function<void(std::string)> on_violation;
    /// A connection may die in the guest and stay open here, as a vsock can just after a restore.
    bool may_go_unanswered = false;
    /// The guest has read all that an earlier daemon or channel sent it.
    bool starts_idle = false;
  };

  struct Counters {
    uint64_t frames_sent = 0;
    uint64_t writes = 0;
    uint64_t connections = 0;
    uint64_t lane_bytes = 0;  ///< Left to the channel's owner.
  };

  /// A guest may send this much that neither carries frames nor acknowledges any, such as a cut connection's tail.
  static constexpr size_t kMostWaste = 8 * kMiB;
  /// A cut connection is reopened at once this many times in a row, and from then on twice a second.
  static constexpr int kQuickRetries = 256;
  /// One that `may_go_unanswered` is reopened if the guest has not greeted by then. It doubles, for slow guests.
  static constexpr Millis kFirstGreetingWait{2000};

  /// Starts a new epoch: the agent forgets any calls from before. Without `batching`, each frame is a write.
  Channel(io::Loop& loop, Events events, bool batching);

  /// Throws `too_large` for a frame that the agent would refuse.
  void send(const protocol::Map& frame);
  /// Bytes that the guest has not acknowledged.
  size_t backlog() const { return link_.held() + queued_bytes_; }
  /// No frame is delivered until `resume`, which may deliver some at once.
  void pause() { paused_ = true; }
  void resume();
  /// While it is quiet it starts no read or write, and frames wait. A write that has begun goes on.
  void set_quiet(bool quiet);
  bool writing() const { return stream_ && stream_->backlog() > 0; }
  /// Drops the connection and opens another. No frame is lost.
  void reconnect();
  const Counters& counters() const { return counters_; }

 private:
  void connect();
  void retry();
  void attach(Fd socket);
  void expect_greeting();
  void gather(std::string& wire);
  void receive(std::string_view wire);
  void on_greeted();
  void count_waste(size_t arrived, size_t useful);

  io::Loop& loop_;
  Events events_;
  protocol::Link link_;
  protocol::FrameReader frames_;
  std::string encoded_;
  bool batching_;
  std::list<std::string> queued_;  // only without batching
  size_t queued_bytes_ = 0;
  bool paused_ = false;
  bool quiet_ = false;
  std::optional<io::Stream> stream_;
  io::Timer retry_;
  Millis retry_delay_{1};
  Millis greeting_wait_ = kFirstGreetingWait;
  TimePoint retries_paid_{};  // each quick retry puts this off
  size_t waste_ = 0;
  Counters counters_;
  Lifetime lifetime_;
};

}  // namespace sandpool::channel
