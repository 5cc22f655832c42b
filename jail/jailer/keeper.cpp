// Ends all the processes that a program has made, which only a PID namespace would do otherwise.
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "jail/jailer/steps.h"

namespace sandpool::jail {
namespace {

sigset_t awaited_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGTERM, SIGCHLD}) sigaddset(&signals, number);
  return signals;
}

/// Only this process can wait for a child, so its id cannot pass to another between the question and the signal.
void kill_children() {
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", unreadable)) {
    const pid_t pid = std::atoi(entry.path().filename().c_str());
    siginfo_t state{};
    if (pid > 0 && waitid(P_PID, pid, &state, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0) kill(pid, SIGKILL);
  }
}

int await_end(pid_t first) {
  const sigset_t signals = awaited_signals();
  while (sigwaitinfo(&signals, nullptr) != SIGTERM) {
    int status = 0;
    for (pid_t ended = 0; (ended = waitpid(-1, &status, WNOHANG | __WALL)) > 0;) {
      if (ended == first) return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    }
  }
  return 128 + SIGTERM;
}

}  // namespace

void prepare_to_keep() {
  const sigset_t signals = awaited_signals();
  check(sigprocmask(SIG_BLOCK, &signals, nullptr), "cannot wait for signals");
  check(prctl(PR_SET_CHILD_SUBREAPER, 1), "cannot adopt its processes");
}

void leave_keeper() {
  const sigset_t signals = awaited_signals();
  check(sigprocmask(SIG_UNBLOCK, &signals, nullptr), "cannot restore its signals");
  check(setsid(), "cannot leave the jailer's process group");
}

void keep(pid_t first) {
  const int code = await_end(first);
  // The children of each one that ends come here in turn.
  do {
    kill_children();
  } while (waitpid(-1, nullptr, __WALL) > 0);
  _exit(code);
}

}  // namespace sandpool::jail
