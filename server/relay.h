// Joins a client's request to a call on a sandbox's agent, and lets neither side run ahead of the other.
#pragma once

#include "sandboxes/sandboxes.h"
#include "server/request.h"

namespace sandpool::server {

class Relay final : public Operation {
 public:
  struct Collected {
    std::string out;  ///< stdout, or a file's data
    std::string err;
    bool truncated = false;
  };

  struct Plan {
    std::string op;
    protocol::Map arguments;
    /// Checks the guest's result and makes the client's. It may throw Failure.
    std::function<protocol::Map(protocol::Value, Collected)> finish;
    protocol::Delivery delivery{};
    /// For each collected stream. What comes beyond it is dropped.
    size_t collect_limit = 0;
    enum class Input {
      none,
      stream,  ///< It simply ends if the client stops sending.
      whole,   ///< It is void unless the client ends it.
    } input = Input::none;
  };

  Relay(Request& request, std::shared_ptr<channel::Agent> agent, Plan plan);

  /// Throws Failure if the call could not be made.
  void begin();
  void cancel() override;
  void proceed() override;
  void close() override;

 private:
  void on_done(Result<protocol::Value> outcome);
  /// Fails the request if its connection holds too much.
  bool charge(size_t bytes);
  void on_output(std::string_view event, std::string data);
  void feed_input();
  void deliver_output();
  void answer();

  Request& request_;
  std::shared_ptr<channel::Agent> agent_;
  Plan plan_;
  channel::Agent::CallId call_ = 0;
  bool input_closed_ = false;
  bool cancelled_ = false;
  struct Piece {
    std::string event;
    std::string data;
    size_t sent = 0;
  };
  std::list<Piece> undelivered_;
  Collected collected_;
  size_t charged_ = 0;
  std::optional<Result<protocol::Value>> outcome_;
};

}  // namespace sandpool::server
