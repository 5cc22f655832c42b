// Linux's freezer stops the commands' cgroup. What is outside that, and everything on gVisor, is stopped as a debugger
// would do it. SIGSTOP will not do, as a shell would take its job for suspended.
#include "guest/copies/hold.h"

#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <set>
#include <thread>

#include "core/paths.h"
#include "core/text.h"
#include "core/units.h"
#include "guest/commands/cgroups.h"
#include "guest/commands/namespaces.h"
#include "guest/commands/timeout.h"
#include "guest/proc.h"

namespace sandpool::guest {
namespace {

/// A thread that takes longer is waiting in the kernel, and stops before it runs any code of its own.
constexpr Millis kLongestStop{250};
/// Each round catches what was started during the one before.
constexpr int kMostRounds = 32;

struct Hold {
  bool active = false;
  std::set<pid_t> traced;
};

Hold& the_hold() {
  static Hold hold;
  return hold;
}

void await(const std::function<bool()>& stopped) {
  const TimePoint deadline = Clock::now() + kLongestStop;
  while (!stopped() && Clock::now() < deadline) std::this_thread::sleep_for(std::chrono::microseconds(200));
}

/// Every orphan becomes the agent's child, so with no child there is no process at all.
bool has_children() {
  siginfo_t ignored{};
  return waitid(P_ALL, 0, &ignored, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0;
}

bool is_in_commands_cgroup(pid_t process) {
  return line_after(cat("/proc/", process, "/cgroup"), "0::/").starts_with(base_name(kCommandsCgroup) + "/");
}

bool has_stopped_or_ended(pid_t thread) {
  siginfo_t cause{};
  return ptrace(PTRACE_GETSIGINFO, thread, nullptr, &cause) == 0 || kill(thread, 0) < 0;
}

/// Returns whether any of them had not been stopped yet.
bool stop_threads(const std::vector<pid_t>& processes) {
  std::vector<pid_t> stopping;
  for (const pid_t process : processes) {
    for (const pid_t thread : threads_of(process)) {
      if (the_hold().traced.contains(thread) || ptrace(PTRACE_SEIZE, thread, nullptr, nullptr) < 0) continue;
      ptrace(PTRACE_INTERRUPT, thread, nullptr, nullptr);
      the_hold().traced.insert(thread);
      stopping.push_back(thread);
    }
  }
  if (stopping.empty()) return false;
  await([&] {
    std::erase_if(stopping, has_stopped_or_ended);
    return stopping.empty();
  });
  return true;
}

void let_go(pid_t thread) {
  siginfo_t cause{};
  if (ptrace(PTRACE_GETSIGINFO, thread, nullptr, &cause) < 0) return;
  // It may have stopped for a signal that came first, which must not be lost.
  const long signal = cause.si_code >> 8 == PTRACE_EVENT_STOP ? 0 : cause.si_signo;
  ptrace(PTRACE_DETACH, thread, nullptr, signal);
}

}  // namespace

std::vector<pid_t> hold_processes(const Platform& platform) {
  Timeout::suspend_all(true);
  if (std::exchange(the_hold().active, true) || !has_children()) return {};
  if (platform.own_kernel) {
    freeze_commands(true);
    await([] { return line_after(cat(kCommandsCgroup, "/cgroup.events"), "frozen") != "0"; });
  }
  std::vector<pid_t> all;
  for (int round = 0; round < kMostRounds; ++round) {
    all = other_processes();
    std::erase_if(all, serves_a_namespace);
    std::vector<pid_t> running = all;
    if (platform.own_kernel) std::erase_if(running, is_in_commands_cgroup);
    if (!stop_threads(running)) break;
  }
  return all;
}

void release_processes() {
  for (const pid_t thread : std::exchange(the_hold(), {}).traced) let_go(thread);
  freeze_commands(false);
}

bool processes_are_held() { return the_hold().active; }

rusage usage_so_far(pid_t process) {
  rusage usage{};
  if (processes_are_held() || ptrace(PTRACE_SEIZE, process, nullptr, nullptr) < 0) return usage;
  ptrace(PTRACE_INTERRUPT, process, nullptr, nullptr);
  await([&] { return has_stopped_or_ended(process); });
  siginfo_t ignored{};
  syscall(SYS_waitid, P_PID, process, &ignored, WSTOPPED | WNOHANG | WNOWAIT | __WALL, &usage);
  let_go(process);
  return usage;
}

void on_thread_stopped(pid_t thread) { processes_are_held() ? void(the_hold().traced.insert(thread)) : let_go(thread); }

}  // namespace sandpool::guest
