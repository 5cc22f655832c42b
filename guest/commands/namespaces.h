// A view of the processes for each user but root, on a kernel that shows every process's variables to everybody.
//
// gVisor did that until December 2025, and has no option to hide other users' processes. So there each user's commands
// get a PID namespace, with a /proc of its own.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <functional>

namespace sandpool::guest {

/// The first process of such a namespace is the agent's program, under this name.
inline constexpr const char* kReaperName = "sandpool-reaper";
[[noreturn]] void run_reaper();

/// Whether one user can read another's variables in the agent's /proc.
bool kernel_shows_variables();
/// Whether it is one of the agent's own processes, which keep a namespace going.
bool serves_a_namespace(pid_t process);

/// Runs in a new process, on the agent's memory, and may not allocate. It calls `execve`, or returns an exit code.
using ChildBody = std::function<int()>;
/// As `vfork` does, and in that user's namespace if one is needed. Throws Failure.
pid_t start_child(uid_t user, const ChildBody& body);

struct Reaped {
  pid_t process = 0;  ///< Not above 0 if no child has ended.
  int status = 0;
  rusage usage{};
};

/// As `wait4` with WNOHANG does for any child. SIGCHLD tells of those in namespaces too.
Reaped reap_child();

}  // namespace sandpool::guest
