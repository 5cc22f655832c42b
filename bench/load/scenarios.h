// One connection's side of a run: it carries out requests, each against a deadline, and checks their answers.
#pragma once

#include <memory>
#include <mutex>
#include <unordered_set>

#include "bench/load/answers.h"
#include "bench/load/load.h"
#include "client/client.h"

namespace sandpool::load {

/// What all connections of a run share.
struct Shared {
  const Plan& plan;
  /// Once set, requests that are still open are given up.
  std::atomic<bool> abandon{false};
  std::mutex mutex;
  std::unordered_set<std::string> sandboxes_seen;
};

struct Answer {
  TimePoint at;
  bool warm = false;
  std::optional<Fault> fault;
};

class Caller {
 public:
  explicit Caller(Shared& shared);

  /// Carries out the plan's scenario once. `ticket` makes its contents unique.
  Answer perform(uint64_t ticket);
  /// An op outside the scenario. Throws Fault.
  protocol::Value ask(std::string_view op, TimePoint deadline);

  /// False once a request went unanswered or the daemon hung up. Closing has then released any sandbox.
  bool connected() const { return client_ != nullptr; }
  bool hung_up_on() const { return hung_up_on_; }

 protected:
  void ping();
  void acquire();
  void run();
  void agent();
  void bulk();
  void upload(const std::string& path, uint64_t size);
  void download(const std::string& path, uint64_t size);
  void release();
  void expect_new(const std::string& sandbox);

  Client::RequestId submit(std::string_view op, protocol::Map arguments, Client::OnOutput on_output = {});
  protocol::Value call(std::string_view op, protocol::Map arguments, Client::OnOutput on_output = {});
  protocol::Value call_inside(std::string_view op, protocol::Map arguments, Client::OnOutput on_output = {});
  protocol::Value exec(protocol::Array argv);
  /// Returns once `condition` holds, or else closes the connection and throws.
  void await(const std::function<bool()>& condition);
  protocol::Value collect(Client::RequestId id);
  void allow(Millis time);

  Shared& shared_;
  const Plan& plan_;
  std::unique_ptr<Client> client_;
  bool hung_up_on_ = false;
  /// Hears of each reply: "ok", or an error's code and message.
  std::function<void(std::string_view, std::string_view)> on_reply_;

  // Of the request in hand.
  TimePoint deadline_;
  std::string last_op_;
  uint64_t key_ = 0;
  std::string sandbox_;
  bool warm_ = false;
};

}  // namespace sandpool::load
