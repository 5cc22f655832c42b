#include "server/successor.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <bit>
#include <filesystem>
#include <sstream>
#include <thread>

#include "core/logs/log.h"
#include "core/paths.h"
#include "io/process.h"
#include "jail/cgroups.h"
#include "sandboxes/journal.h"
#include "server/service_manager.h"
#include "supervisor/messages.h"

namespace sandpool::server {
namespace {

/// The listener's descriptor, and a 0 or 1 for `owns_socket`. Later releases may only add to its end.
constexpr const char* kInheritanceVariable = "SANDPOOL_INHERITANCE";
constexpr const char* kKeptVariable = "SANDPOOL_KEPT_RUNNING";

/// A first build of an image is among what it may have to do.
constexpr Millis kLongestPreparation = std::chrono::hours(1);
/// Before a daemon has taken its signals, one would kill it.
constexpr Millis kReadyForSignals{500};
constexpr Millis kFirstRestartDelay{50};
constexpr Millis kLongestRestartDelay{5000};

void bequeath(int listener, bool owns_socket) {
  setenv(kInheritanceVariable, cat(listener, " ", owns_socket ? 1 : 0).c_str(), 1);
}

/// Its number, or 0 if none has come in that time.
int next_signal(const Fd& signals, Millis patience) {
  pollfd readable{signals.get(), POLLIN, 0};
  signalfd_siginfo signal{};
  const bool has_come =
      poll(&readable, 1, static_cast<int>(patience.count())) > 0 && read(signals.get(), &signal, sizeof signal) > 0;
  return has_come ? static_cast<int>(signal.ssi_signo) : 0;
}

}  // namespace

Inheritance take_inheritance() {
  Inheritance inheritance;
  int listener = -1;
  if (!(std::istringstream(environment(kInheritanceVariable)) >> listener >> inheritance.owns_socket))
    return {take_activated_socket()};
  unsetenv(kInheritanceVariable);
  check(fcntl(listener, F_SETFD, FD_CLOEXEC), "cannot take over the socket");
  inheritance.listener.reset(listener);
  inheritance.children = io::family_of(getpid());
  return inheritance;
}

std::string handover_format() { return cat(supervisor::kVersion, ".", sandboxes::kJournalVersion); }

Successor::Successor(char** argv) : argv_{std::filesystem::absolute(std::bit_cast<const char*>(getauxval(AT_EXECFN)))} {
  while (*++argv != nullptr) argv_.emplace_back(*argv);
}

void Successor::prepare(const std::stop_token& stop) const {
  io::Invocation invocation{argv_, io::inherited_environment(), "."};
  invocation.argv.insert(invocation.argv.end(), {"--prepare", "--handover-format", handover_format()});
  invocation.death_signal = SIGTERM;
  io::run_tool(invocation, {kLongestPreparation, stop});
}

void Successor::exec(const Inheritance& inheritance) const {
  std::vector<char*> argv;
  argv.reserve(argv_.size() + 1);
  for (const std::string& argument : argv_) argv.push_back(const_cast<char*>(argument.c_str()));
  argv.push_back(nullptr);
  bequeath(inheritance.listener.get(), inheritance.owns_socket);
  check(fcntl(inheritance.listener.get(), F_SETFD, 0), "cannot pass the socket on");
  check(execv(argv[0], argv.data()), "cannot run", argv_[0]);
}

bool Successor::is_kept_running() { return !environment(kKeptVariable).empty(); }

int Successor::keep_running(const Fd& signals, const Fd& listener, Millis downtime) const {
  prctl(PR_SET_NAME, "sandpool-parent");
  setenv(kKeptVariable, "1", 1);
  jail::keep_cgroup_claim_private();
  io::Invocation invocation{
      .argv = argv_, .folder = ".", .fds = {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}, .own_session = false};
  if (listener) bequeath(static_cast<int>(invocation.fds.size()), false);
  if (listener) invocation.fds.push_back(listener.get());
  invocation.env = io::inherited_environment();

  TimePoint sandboxes_wait_until;
  bool has_crashed_in_stop = false;
  for (Millis delay{0};;) {
    const TimePoint began = Clock::now();
    io::Child daemon(invocation);
    daemon.let_go();
    bool is_to_stop = false;
    int status = 0;
    // As a container's first process, this is also the parent of every orphan.
    for (pid_t ended = 0; ended != daemon.pid(); ended = waitpid(-1, &status, WNOHANG)) {
      const int signal = ended > 0 ? 0 : next_signal(signals, kLongestRestartDelay);
      if (signal == 0 || signal == SIGCHLD) continue;
      std::this_thread::sleep_until(began + kReadyForSignals);
      kill(daemon.pid(), signal);
      is_to_stop = is_to_stop || signal == SIGTERM || signal == SIGINT;
    }
    if (WIFSIGNALED(status)) {
      sandboxes_wait_until = Clock::now() + downtime;
      if (is_to_stop && std::exchange(has_crashed_in_stop, true)) return 128 + WTERMSIG(status);
      if (is_to_stop) kill(getpid(), SIGTERM);
    } else if (status == 0 || is_to_stop || Clock::now() >= sandboxes_wait_until) {
      return WEXITSTATUS(status);
    }
    delay = std::clamp(elapsed(began) > kLongestRestartDelay ? Millis(0) : 2 * delay, kFirstRestartDelay,
                       kLongestRestartDelay);
    const std::string how = WIFSIGNALED(status) ? cat("signal ", WTERMSIG(status)) : cat("code ", WEXITSTATUS(status));
    log::error("the daemon has failed, and is started again", {{"how", how}, {"in", format_duration(delay)}});
    // A signal to stop stays pending, and is for the next daemon, which has the sandboxes to save.
    std::this_thread::sleep_for(delay);
  }
}

}  // namespace sandpool::server
