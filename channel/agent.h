// Calls to one sandbox's agent, each with its own flow control. The agent is not trusted to keep any of the rules.
#pragma once

#include <map>
#include <set>

#include "channel/channel.h"
#include "channel/lane_upload.h"
#include "io/task.h"
#include "protocol/replies.h"

namespace sandpool::channel {

class Agent {
 public:
  using CallId = uint64_t;
  static constexpr size_t kMaxCalls = 8192;
  /// File transfers beyond this many wait for their turn, because each has a window's worth of data under way.
  static constexpr size_t kMaxTransfers = 128;
  static constexpr size_t kMaxBacklog = 64 * kMiB;
  /// Events that cost no credit, and that a call may get beyond one for each byte of its input.
  static constexpr size_t kFreeEvents = 1024;

  /// Never called from within `call`. A handler may make, cancel or abandon calls, and may close the agent.
  struct Handler {
    std::function<void(Result<protocol::Value>)> on_done;
    /// Each must be answered with `consumed`, now or later, or the stream stops.
    std::function<void(std::string_view event, std::string data)> on_output;
    /// `write` may take more.
    io::Callback on_input_room;
    /// It does not make the agent `busy`.
    bool standing = false;
  };

  struct Events {
    std::function<Fd()> connect;
    /// The agent broke the protocol or fell silent. The owner should close it.
    std::function<void(std::string)> on_lost;
    /// While this holds, its silence does not count against it. Optional.
    std::function<bool()> may_be_held_up;
    bool may_go_unanswered = false;  ///< As for io::Channel.
    bool starts_idle = false;        ///< Likewise.
  };

  /// Without a `lane`, bulk bytes go in frames too.
  Agent(io::Loop& loop, Events events, bool batching = true, Fd lane = {});

  bool has_lane() const { return lane_.has_value(); }

  /// Throws Failure if the call was not sent.
  CallId call(std::string_view op, protocol::Map arguments, Handler handler);
  using OnOutput = std::function<void(std::string_view event, std::string_view data)>;
  /// A call that has no input. Cancelling it abandons the call, and so does a Failure that `on_output` throws.
  io::Task<protocol::Value> ask(std::string_view op, protocol::Map arguments = {}, OnOutput on_output = {});
  CallId next_id() const { return last_id_ + 1; }
  /// Sends as much as the call's credit or the lane allows, and returns how much that was.
  size_t write(CallId id, std::string_view data);
  /// Returns false if the call is still waiting for its turn, or for the lane to empty. `on_input_room` then follows.
  bool end_input(CallId id);
  void consumed(CallId id, size_t bytes);
  /// The call still ends through its handler.
  void cancel(CallId id);
  /// Cancels the call if it is open, and never calls its handler again. A transfer with a handler keeps its turn until
  /// this is called, as its data may still be waiting for a slow client.
  void abandon(CallId id);

  /// From now on, an agent that answers nothing for `timeout` is lost.
  void expect_heartbeat(Millis timeout);
  /// For a guest that is paused.
  void stop_heartbeat();
  void reconnect();
  /// See `Channel::set_quiet`.
  void set_quiet(bool quiet);
  bool writing() const { return channel_ && channel_->writing(); }
  /// Whether any caller waits for an answer.
  bool busy() const;
  /// The lane's file, if it holds input that the guest has not finished with.
  Fd lane_in_use() const;
  /// Fails every call, present and future.
  void close(const Error& error);

  Channel::Counters counters() const;

 private:
  struct Call {
    std::shared_ptr<Handler> handler;
    bool transfer = false;
    protocol::Map unsent{};
    bool takes_bulk = false;
    size_t input_credit = 0;
    uint64_t input_sent = 0;
    int64_t output_credit = protocol::guest::kOutputWindow;
    size_t owed = 0;
    protocol::OpInfo op;
    size_t free_events = kFreeEvents;

    void took_input(size_t bytes);
    void spend_free_event();
  };

  Call* find_sent(CallId id);
  void send(CallId id, Call& call);
  void offer_input_room(CallId id);
  void receive(protocol::Map frame);
  void receive_output(CallId id, Call& call, protocol::Reply reply);
  void fetch_from_lane(CallId id, std::string event, uint64_t slot, uint64_t size);
  bool free_slot(CallId id);
  void finish(CallId id, Result<protocol::Value> outcome);
  void end_turn(CallId ended);
  void beat(Millis timeout);

  io::Loop& loop_;
  std::function<void(std::string)> on_lost_;
  std::function<bool()> may_be_held_up_;
  std::optional<Channel> channel_;
  std::optional<io::Lane> lane_;
  std::optional<LaneUpload> upload_;
  /// The slots of the lane whose output has not been consumed, oldest first.
  std::vector<std::pair<CallId, uint64_t>> taken_slots_;
  uint64_t lane_bytes_ = 0;
  std::map<CallId, Call> calls_;
  std::set<CallId> waiting_transfers_;
  std::set<CallId> turns_;
  CallId last_id_ = 0;
  std::optional<Error> closed_;
  io::Timer heartbeat_;
  int silent_beats_ = 0;
};

}  // namespace sandpool::channel
