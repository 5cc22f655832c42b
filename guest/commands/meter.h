// Measures what one command uses.
//
// When a process is reaped, the kernel tells its CPU time and the most memory of any one process that it waited for.
// Samples of the command's cgroup add what that leaves out: processes that run together, and those that are killed.
#pragma once

#include <sys/resource.h>

#include "guest/commands/cgroups.h"
#include "guest/commands/timeout.h"
#include "protocol/ops/commands.h"

namespace sandpool::guest {

class Meter {
 public:
  Meter();

  /// The command has begun. If it is `never_reaped`, the cgroup already holds the process that runs it.
  void restart(const Cgroup& cgroup, bool never_reaped);
  /// Not for a background process, as that would keep an idle sandbox awake.
  void sample_now_and_then();
  void sample();
  /// The shell that ran a command which is never reaped has finished it. `record` is the most memory that the shell or
  /// any of its children had had until then, and is brought up to date.
  void ask_shell(pid_t shell, uint64_t& record);
  protocol::Usage finish(const rusage& reaped);

 private:
  void await_sample(Clock::duration least);

  const Cgroup* cgroup_ = nullptr;
  bool never_reaped_ = false;
  bool samples_ = false;
  TimePoint began_ = Timeout::now();
  uint64_t refused_before_;
  Millis earlier_cpu_{};
  Millis cpu_{};
  uint64_t memory_ = 0;
  Fd kernels_peak_;
  Timeout timer_;
};

}  // namespace sandpool::guest
