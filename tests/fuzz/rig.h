// A real Agent on a real loop, between callers that check what they are given and a guest that a target plays.
#pragma once

#include <deque>

#include "channel/agent.h"
#include "tests/fuzz/fuzz.h"

namespace sandpool::fuzz {

/// The bytes from `offset` on of the input that every caller sends.
std::string_view input_at(uint64_t offset, size_t size);

class Rig {
 public:
  /// What a caller does when it is next called back.
  enum class Reflex { nothing, cancel, abandon, call, close, count };

  struct Caller {
    uint64_t id = 0;
    std::string op;
    bool prompt = true;  ///< It consumes its output at once.
    Reflex reflex = Reflex::nothing;
    uint64_t offered = 0;
    uint64_t written = 0;
    bool wants_end = false;
    bool input_ended = false;
    std::deque<size_t> unconsumed{};
    size_t window_used = 0;
    bool ended = false;
    bool abandoned = false;
  };

  Rig(bool batching, bool with_lane);
  /// Closes the agent, and checks that every call has ended.
  ~Rig();

  /// A caller does something. Its calls have the ids 1, 2 and so on.
  void act_as_caller(Input& in);
  Caller* open(std::string_view op, bool prompt = true);
  void offer(Caller& caller, size_t bytes);
  std::deque<Caller>& callers() { return callers_; }

  // The guest's doings.
  void say(const protocol::Map& frame);
  /// As part of its stream of frames.
  void say_bytes(std::string_view bytes) { link_.send(bytes); }
  /// Past its link.
  void put_on_wire(std::string_view bytes);
  void hang_up();
  const Fd& lane() const { return lane_; }
  bool deaf = false;

  /// Runs the loop until nothing moves. Timers and the lane may still be at work.
  void settle();
  void wait(Millis time);
  /// Empty until it is.
  const std::string& why_lost() const { return lost_; }
  bool over() const { return closed_ || !lost_.empty(); }

  std::function<void(const protocol::Value& frame)> on_heard;
  std::function<void(const Caller&, const std::string& data)> on_output;
  std::function<void(const protocol::Value& result)> on_result;

 private:
  Fd connect();
  bool exchange();
  void take_outcome(Caller& caller, Result<protocol::Value> outcome);
  void take_output(Caller& caller, std::string_view event, const std::string& data);
  void consume(Caller& caller);
  void feed(Caller& caller);
  void react(Caller& caller, Reflex reflex);
  void close();

  HeapGrowth growth_;
  Fd lane_;
  Fd socket_;
  protocol::Link link_{protocol::Link::Role::guest};
  protocol::FrameReader frames_;
  std::string unwritten_;
  std::deque<Caller> callers_;
  size_t slots_held_ = 0;
  size_t input_left_;
  int waits_left_ = 3;
  bool close_when_lost_ = true;
  std::string lost_;
  bool closed_ = false;
  std::optional<channel::Agent> agent_;
};

}  // namespace sandpool::fuzz
