// A connection in a chaos run: the checked work that it does, and the ways in which it leaves mid-request.
#pragma once

#include "bench/load/chaos/chaos.h"
#include "bench/load/scenarios.h"

namespace sandpool::load::chaos {

/// What all threads of a run share. `mutex` guards the counts of jobs and requests.
struct RunState : Shared {
  Findings findings;
  /// Set once no more work or faults should begin.
  std::atomic<bool> calm{false};

  void count(std::string_view outcome, std::string_view message);
  /// Returns early once it is calm.
  void rest_until(TimePoint time) const;
};

class Workload : public Caller {
 public:
  /// Throws Failure if it cannot connect.
  explicit Workload(RunState& state);
  Workload(const Workload&) = delete;
  Workload& operator=(const Workload&) = delete;

  /// Afterwards it gives back what the job took. `key` makes its contents and choices unique.
  std::optional<Fault> work(Job job, uint64_t key);
  /// Gets as far as the request that `kind` drops, which is left open. Returns false if that was not possible.
  bool get_halfway(FaultKind kind, uint64_t key, uint64_t most_machines);

  /// An op outside any job. Throws Fault.
  protocol::Value request(std::string_view op, protocol::Map arguments = {});

 private:
  std::optional<Fault> attempt(std::string_view name, const std::function<void()>& action);
  uint64_t roll(uint64_t sides);

  void round_trip();
  void write_through();
  void go_back();
  void branch();
  void suspend();
  void take_over();

  void take();
  void adopt(const std::string& sandbox);
  void mark(uint64_t version);
  void expect_mark(uint64_t version);
  void start_upload();
  void start_stream();
  void join_queue(uint64_t most_machines);

  RunState& state_;
  uint64_t dice_ = 0;
  /// Releases and deletions. One that fails is tried again after the next job.
  std::vector<std::pair<std::string, protocol::Map>> chores_;
};

}  // namespace sandpool::load::chaos
