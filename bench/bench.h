// What the benchmarks share. Each measures both sides of its ratios in turn, and checks every answer.
#pragma once

#include "core/text.h"
#include "tests/support/daemon.h"
#include "vmm/backends.h"

namespace sandpool::bench {

using testing::Daemon;

class Report {
 public:
  static void figure(std::string_view what, double value, const char* unit);
  void at_most(std::string_view what, double value, const char* unit, double limit);
  void at_least(std::string_view what, double value, const char* unit, double limit);
  bool all_met() const { return all_met_; }

 private:
  void verdict(std::string_view what, double value, const char* unit, const char* bound, double limit, bool met);

  bool all_met_ = true;
};

struct Samples : std::vector<double> {
  /// By nearest rank.
  double percentile(size_t percent) const;
  double median() const { return percentile(50); }
};

/// A command, and the one line that it must print.
struct Job {
  protocol::Strings argv;
  std::string line;
};

inline const Job kEcho{{"/bin/echo", "hello"}, "hello"};

std::shared_ptr<const vmm::Backend> backend_measured();
std::string qemu_program();

double milliseconds_since(TimePoint start);
void rest(Millis time);
/// Throws Failure, saying `what`, unless it holds.
void require(bool holds, std::string_view what);
/// Waits until the pool is full and quiet, with `leased` sandboxes out.
void settle(const Daemon& daemon, uint64_t leased = 0);
/// Milliseconds from `start` to the job's output.
double time_to_output(Client& client, const std::string& sandbox, const Job& job, TimePoint start = Clock::now());
/// The same from before an `acquire`, which must be a hit or a miss as `warm` says.
double acquire_and_run(Client& client, bool warm, const Job& job);

/// The pages that no other process maps.
double private_mib(pid_t pid);
/// That for each machine. Where a machine is several processes, the daemon's own mean stands in.
Samples private_mib_each(const Daemon& daemon);

// latency.cpp
void warm_acquire(Report& report);
void warm_echo(Report& report);
void empty_pool(Report& report);
void python(Report& report);
void ready_interpreter(Report& report);
// sustained.cpp
void sustained(Report& report);
// batching.cpp
void small_frames(Report& report);
void bulk(Report& report);
void counts(Report& report);
// checkpoints.cpp
void checkpoint_pause(Report& report);
void restores(Report& report);
void chains(Report& report);
void forks(Report& report);
// jail.cpp
void jail_cost(Report& report);
// network.cpp
void network_cost(Report& report);
// recovery.cpp
void recovery(Report& report);
// workspaces.cpp
void workspaces(Report& report);
// images.cpp
void shared_images(Report& report);
void idle_templates(Report& report);
void sizes_and_volumes(Report& report);
// scale.cpp
void many_sandboxes(Report& report);
void many_connections(Report& report);
void overload(Report& report);

}  // namespace sandpool::bench
