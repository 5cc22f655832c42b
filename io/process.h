// Other processes as the host sees them: what they use, and their claim on the CPU.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace sandpool::io {

struct Usage {
  std::chrono::nanoseconds cpu{0};
  /// Anonymous memory, which includes each page that it has changed in a private map.
  uint64_t memory = 0;
  uint64_t disk = 0;  ///< Only where that is asked for.
};

/// For files of /proc and /sys that may be gone.
std::string text_or_nothing(const std::string& path);

/// Zeros if the process has gone.
Usage usage_of(pid_t pid);
/// Leaves out the memory that a forked process still shares. Any thread may call it.
std::function<Usage()> gauge_of_fork(pid_t pid);
/// Of those that this process has waited for, and theirs.
std::chrono::nanoseconds cpu_of_ended_children();
std::vector<pid_t> threads_of(pid_t pid);
/// The process first, and then all below it, parents before their children.
std::vector<pid_t> family_of(pid_t pid);
/// The machine's memory, or this process's cgroup's limit if that is lower.
uint64_t host_memory();
/// Those that this process may run on.
uint32_t usable_cores();

/// Linux lets anybody lower a process's priority, but not everybody undo that. Empty if this process can; otherwise the
/// remedy, and a yielding process then only gives up its right to preempt others.
std::string yield_problem();
/// For all threads of a child, or of its whole family.
void yield_cpu(pid_t pid, bool yielding, bool family = false);

/// The calling thread works in short spells, so Linux 6.12 and later let it go first when it wakes. It gains no share
/// of the CPU by that, and nothing that it starts inherits it.
void wake_promptly();

/// Whether any of its threads has a seccomp filter beyond those that it inherited from this process and was `given`.
bool has_own_filter(pid_t pid, unsigned given);

}  // namespace sandpool::io
