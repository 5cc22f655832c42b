// Joins a client's request to a call on a sandbox's agent, and lets neither side run ahead of the other.
#pragma once

#include "server/request.h"

namespace sandpool::server {

/// The fields of `message` that belong to its base `Part`. They are moved.
template <class Part>
protocol::Map part_of(Part& message) {
  return protocol::to_map(std::move(message));
}

class Relay final : public Pump {
 public:
  enum class Input {
    none,
    stream,  ///< It simply ends if the client stops sending.
    whole,   ///< It is void unless the client ends it.
  };

  struct Call {
    std::string op;
    protocol::Map arguments;
    protocol::Delivery delivery{};
    /// For each collected stream. What comes beyond it is dropped.
    size_t collect_limit = 0;
    Input input = Input::none;
    /// Gets the data of each `outcome` event, after the output that came before it has been passed on.
    std::function<void(std::string_view data)> on_outcome{};
  };

  /// The sandbox must be running.
  Relay(Request& request, const sandboxes::Sandbox& sandbox, Call call);
  ~Relay();

  /// Ends when the agent has answered and all output has been passed on. It throws the agent's error.
  io::Task<> run();

  // After that, one of these gives the agent's result. It is built anew from its type, so a guest cannot add to it.
  template <class Result>
  Result result() {
    try {
      return protocol::from_result<Result>(std::move(outcome_.value().value()));
    } catch (const Failure& failure) {
      malformed(failure.what());
    }
  }
  /// Where `Whole` is a `Status` with the collected output.
  template <class Whole, class Status>
  Whole result_with_output() {
    Whole whole{result<Status>(), {std::move(collected_.out)}, {std::move(collected_.err)}};
    whole.truncated = whole.truncated || collected_.truncated;
    if constexpr (requires { whole.usage; }) add_refusals(whole.usage.network_refused);
    return whole;
  }
  protocol::Download download();
  [[noreturn]] static void malformed(std::string_view what);

  void proceed() override;
  void close() override;
  bool take_cancel() override;

 private:
  struct Collected {
    std::string out;  ///< stdout, or a file's data
    std::string err;
    bool truncated = false;
  };

  /// `refused` has the names that the agent refused itself, while the sandbox had no network.
  void add_refusals(std::optional<protocol::Strings>& refused) const;
  void on_done(Result<protocol::Value> outcome);
  /// Fails the request if its connection holds too much.
  bool charge(size_t bytes);
  void on_output(std::string_view event, std::string data);
  void feed_input();
  void deliver_output();

  std::shared_ptr<channel::Agent> agent_;
  Call call_;
  std::shared_ptr<network::RefusalLog> refusals_;
  uint64_t refused_before_;
  channel::Agent::CallId id_ = 0;
  io::Promise<> finished_;
  bool closed_ = false;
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

/// For a call to the request's sandbox whose result has no output in it.
template <class Result>
io::Task<Result> call_agent(Request& request, Relay::Call call) {
  Relay relay(request, *request.sandbox(), std::move(call));
  co_await relay.run();
  co_return relay.result<Result>();
}

/// For one whose result is a file's worth of bytes.
io::Task<protocol::Download> download(Request& request, std::string op, protocol::Map arguments,
                                      protocol::Delivery delivery);

}  // namespace sandpool::server
