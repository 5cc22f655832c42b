// Keeping every process still while the machine is saved, so that none runs in a copy before that has its own
// randomness.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <vector>

#include "guest/boot/boot.h"

namespace sandpool::guest {

/// Stops them all, unseen by their parents, and returns them. Returns none if they were held already.
std::vector<pid_t> hold_processes(const Platform& platform);
/// Also undoes `freeze_commands`.
void release_processes();
/// Meanwhile no command may be started.
bool processes_are_held();
/// What a process of one thread has used so far, with the children that it has waited for. The kernel tells that only
/// of a stopped process, so this stops it for a moment. All is 0 if it cannot.
rusage usage_so_far(pid_t process);
/// For a thread that `waitpid` reports as stopped. One that was slow to stop may do so after the release.
void on_thread_stopped(pid_t thread);

}  // namespace sandpool::guest
