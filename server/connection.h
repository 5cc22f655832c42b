// One client: its frames, its open requests and their order, and the limits on what it may make the daemon hold.
#pragma once

#include <deque>
#include <map>

#include "core/lifetime.h"
#include "io/stream.h"
#include "protocol/frames.h"
#include "server/request.h"

namespace sandpool::server {

class Router;

class Connection {
 public:
  // At any of these three, the daemon stops reading from the client until there is room.
  static constexpr size_t kMaxOpenRequests = 4096;
  static constexpr size_t kMaxHeldInput = 64 * kMiB;
  static constexpr size_t kMaxUnreadReplies = 32 * kMiB;
  /// Open requests may be waiting for a frame that is stuck behind those limits. So if none ends for this long, the
  /// daemon reads on, to twice the first two, and refuses new work.
  static constexpr Millis kStall{1000};
  /// With this much unread, output from sandboxes is held up at its source.
  static constexpr size_t kCongestedAt = 1 * kMiB;
  static constexpr size_t kMaxCollected = 256 * kMiB;
  /// With this much unread, only small replies are added.
  static constexpr size_t kMaxBacklog = 256 * kMiB;
  static constexpr size_t kSmallReply = 32 * kKiB;
  static constexpr size_t kRememberedOutcomes = 4096;

  /// `on_closed` is called once, and should destroy the connection in a later turn of the loop.
  Connection(io::Loop& loop, const Config& config, Router& router, uint64_t id, Fd socket, io::Callback on_closed);

  uint64_t id() const { return id_; }
  io::Loop& loop() const { return loop_; }
  /// Its user is in `proxy_uids`.
  bool is_proxy() const;
  /// No request is open and every reply has left.
  bool quiet() const { return requests_.empty() && stream_.backlog() == 0; }
  bool has_request_from_before(TimePoint time) const;
  /// It then closes once it has answered all that the client could still send. So the client knows of each request
  /// whether it was taken.
  void retire_if_quiet();
  /// The client has closed both directions.
  void on_hangup();
  void close();

  // The rest is for this connection's requests.
  /// All that arrives from now on is for this tenant.
  void bind(const std::string& tenant) { bound_ = tenant; }
  std::shared_ptr<Request> find(uint64_t request) const;
  /// Whether a recent request succeeded.
  std::optional<bool> outcome(uint64_t request) const;
  /// Throws `too_large` or `overloaded`, and sends nothing, if the frame does not fit. An error always does.
  void send(const protocol::Map& frame);
  void on_ended(uint64_t request, bool succeeded);
  void hold(size_t bytes) { held_ += bytes; }
  void let_go(size_t bytes);

  /// The client has stopped sending, so no `send` or `credit` will come.
  bool silent() const { return silent_; }
  /// For one piece. If there is none, `request` queues, and is told to proceed when its turn comes.
  bool room_for_output(uint64_t request);
  /// Accounts for output that is being gathered into a reply or is waiting for room. Throws `overloaded`.
  void collect(size_t bytes);
  void uncollect(size_t bytes) { collected_ -= bytes; }

 private:
  struct Open {
    std::shared_ptr<Request> request;
    std::vector<std::weak_ptr<Request>> dependents;
    bool awaits_room = false;
  };

  /// An exception that belongs to no one request ends this connection, and no other.
  void attempt(const std::function<void()>& step);
  void pump();
  void start_requests();
  void schedule_pump();
  bool at_limits(size_t times) const;
  bool full() const;
  void watch_for_stall();
  void admit(Result<protocol::Map> frame);
  void queue_input(Request& sender);
  void lose_input(std::optional<uint64_t> target);
  void order(const std::shared_ptr<Request>& request, uint64_t after);
  void on_written();
  void finish_if_done();

  io::Loop& loop_;
  const Config& config_;
  Router& router_;
  uint64_t id_;
  uint32_t uid_;
  std::string bound_;
  io::Callback on_closed_;
  protocol::FrameReader frames_;
  std::map<uint64_t, Open> requests_;
  struct Unblocked {
    std::weak_ptr<Request> request;
    uint64_t after;
    bool may_run;
  };
  std::list<Unblocked> unblocked_;
  std::deque<std::pair<uint64_t, bool>> outcomes_;
  std::list<uint64_t> awaiting_room_;
  std::optional<uint64_t> has_turn_;
  std::optional<io::Timer> stall_timer_;
  bool admitted_ = false;  ///< since that timer was last set
  bool stalled_ = false;
  size_t held_ = 0;
  size_t collected_ = 0;
  bool paused_ = false;
  bool pump_due_ = false;
  bool read_to_end_ = false;
  bool retired_ = false;
  const TimePoint opened_ = Clock::now();
  bool silent_ = false;
  bool hung_up_ = false;
  bool closed_ = false;
  io::Stream stream_;
  Lifetime lifetime_;
};

}  // namespace sandpool::server
