#include "guest/commands/process_table.h"

#include <fcntl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "guest/commands/namespaces.h"
#include "guest/commands/process.h"
#include "guest/copies/hold.h"
#include "protocol/guest.h"

namespace sandpool::guest {
namespace {

/// A fork bomb makes orphans as fast as they are reaped, and its timeout must still get a turn.
constexpr Millis kLongestReaping{10};

// Not every kernel shields PID 1 from signals. They are blocked rather than ignored, which commands would inherit.
Fd child_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  Fd fd(check(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), "cannot watch for signals"));
  sigfillset(&signals);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  return fd;
}

}  // namespace

ProcessTable::ProcessTable(const Platform& platform, std::function<bool()> batching)
    : batching_(std::move(batching)),
      cgroups_(platform),
      memory_guard_(platform, cgroups_),
      null_(open_file("/dev/null", O_RDONLY)),
      signals_(child_signals(), [this] { reap(); }),
      buffer_(protocol::guest::kMaxChunk, '\0') {
  signals_.want(true, false);
}

void ProcessTable::reap() {
  signalfd_siginfo ignored{};
  std::ignore = read(signals_.fd(), &ignored, sizeof ignored);
  const TimePoint deadline = Clock::now() + kLongestReaping;
  do {
    const Reaped child = reap_child();
    if (child.process <= 0) return;
    if (WIFSTOPPED(child.status)) {
      on_thread_stopped(child.process);
    } else if (const auto node = running_.extract(child.process)) {
      node.mapped()->on_ended(child.status, child.usage);
    }
  } while (Clock::now() < deadline);
  more_to_reap_.after(Millis(0), [this] { reap(); });
}

std::vector<pid_t> ProcessTable::shown_pids() const {
  std::vector<pid_t> pids;
  pids.reserve(running_.size());
  for (const auto& [pid, process] : running_) pids.push_back(process->shown_pid());
  return pids;
}

ProcessTable::OutputPipe::OutputPipe(Pipe pipe) : ours(std::move(pipe.read), [] {}), theirs(std::move(pipe.write)) {
  ours.want(true, false);
}

void ProcessTable::get_ready() {
  try {
    while (ready_pipes_.size() < 2) ready_pipes_.emplace_back();
    cgroups_.get_ready();
  } catch (const Failure&) {
    // The next command tries again, and reports it.
  }
}

void ProcessTable::discard(Fd pipe) {
  const auto slot = discarding_.emplace(discarding_.end());
  slot->emplace(std::move(pipe), [this, slot] {
    if (read((*slot)->fd(), buffer_.data(), buffer_.size()) == 0) discarding_.erase(slot);
  });
  (*slot)->want(true, false);
}

}  // namespace sandpool::guest
