// What the commands of a sandbox share.
#pragma once

#include <list>
#include <memory>
#include <unordered_map>

#include "guest/commands/cgroups.h"
#include "guest/commands/memory_guard.h"
#include "guest/commands/output_tail.h"
#include "guest/events.h"
#include "protocol/ops/commands.h"

namespace sandpool::guest {

class Process;

/// A command that has lost its caller.
struct Orphan {
  std::unique_ptr<Process> process;
  OutputTail output;
  std::optional<protocol::ExitStatus> status;  ///< If it has ended.
};

/// As PID 1, it also reaps every orphan.
class ProcessTable {
 public:
  static constexpr size_t kMaxProcesses = 256;

  /// A wide pipe holds a slot of the lane, in memory that counts against its command.
  static constexpr size_t kMaxWidePipes = 2;

  ProcessTable(const Platform& platform, std::function<bool()> batching);

  /// Makes it a background process.
  std::function<void(Orphan)> adopt;
  MemoryGuard& memory_guard() { return memory_guard_; }
  void set_aside(bool aside) { cgroups_.set_aside(aside); }

 private:
  friend class Process;

  struct OutputPipe {
    explicit OutputPipe(Pipe pipe = make_pipe());
    Poll ours;
    Fd theirs;
  };

  void reap();
  std::vector<pid_t> shown_pids() const;
  /// Makes the next command's pipes and finds its cgroup while nobody waits for that.
  void get_ready();
  /// Reads a pipe to its end, so that what a command left running is neither blocked nor killed by SIGPIPE.
  void discard(Fd pipe);

  std::function<bool()> batching_;
  size_t wide_pipes_ = 0;
  Cgroups cgroups_;
  MemoryGuard memory_guard_;
  Fd null_;
  Poll signals_;
  Timer more_to_reap_;
  Timer at_rest_;
  std::list<OutputPipe> ready_pipes_;
  std::string buffer_;
  std::unordered_map<pid_t, Process*> running_;
  std::list<std::optional<Poll>> discarding_;
};

}  // namespace sandpool::guest
