// sandpool-supervisor: the parent of every machine, so that machines can outlive sandpoold.
//
// It is two processes. The first, the janitor, only waits for the second to end, however that happens. It then ends
// whatever is left, and removes the machines' cgroups, and their folders unless a daemon is there to do that.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <thread>

#include "core/ids.h"
#include "core/paths.h"
#include "core/text.h"
#include "supervisor/program/children.h"
#include "supervisor/program/service.h"

namespace sandpool::supervisor {
namespace {

namespace fs = std::filesystem;

constexpr Millis kLongestRemoval{5000};

/// Machines inherit these. Linux goes by a process's own limit when the daemon gives it its priority back.
void raise_limits() {
  for (const auto resource : {RLIMIT_NOFILE, RLIMIT_NICE}) {
    rlimit limit{};
    getrlimit(resource, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(resource, &limit);
  }
}

void remove_cgroups(std::string_view start) {
  const TimePoint deadline = Clock::now() + kLongestRemoval;
  std::error_code unreadable;
  for (const auto& entry : fs::directory_iterator(parent_path(start), unreadable)) {
    while (entry.path().string().starts_with(start) && rmdir(entry.path().c_str()) < 0 && errno == EBUSY &&
           Clock::now() < deadline)
      std::this_thread::sleep_for(Millis(2));
  }
}

// A daemon that was killed holds its lock until the kernel has finished with it.
bool lock_out_daemons(const Fd& folder) {
  for (int tries = 0; folder && flock(folder.get(), LOCK_EX | LOCK_NB) < 0; std::this_thread::sleep_for(Millis(10))) {
    if (++tries == 20) return false;
  }
  return true;
}

void clean_up(const Fd& cgroups, pid_t supervisor) {
  const std::string machines = cat("/proc/self/fd/", kStateFolderFd, "/", kMachinesFolder);
  const Fd folder(open(machines.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const bool is_alone = lock_out_daemons(folder);
  const std::string starts = read_text(cat("/proc/self/fd/", cgroups.get()));
  for (const std::string_view start : split(starts, '\n')) {
    if (!start.empty() && (is_alone || start.ends_with(cat("-", supervisor, "-")))) remove_cgroups(start);
  }
  if (!is_alone) return;
  unlinkat(kStateFolderFd, kSocketName.data(), 0);
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(machines, ignored)) {
    if (is_sandbox_id(entry.path().filename().string())) fs::remove_all(entry, ignored);
  }
}

void run() {
  raise_limits();
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGTERM, SIGINT, SIGHUP, SIGPIPE}) sigaddset(&signals, number);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  check(prctl(PR_SET_CHILD_SUBREAPER, 1), "cannot adopt its processes");
  const Fd cgroups(check(memfd_create("cgroups", MFD_CLOEXEC), "cannot make a file in memory"));
  const pid_t supervisor = check(fork(), "cannot start");
  if (supervisor == 0) {
    serve(cgroups);
    close(kListenerFd);
    return end_all_children([](pid_t /*any*/) { return false; });
  }
  prctl(PR_SET_NAME, "sandpool-sweep");
  close(kListenerFd);
  while (waitpid(-1, nullptr, __WALL) != supervisor) {
  }
  end_all_children([](pid_t /*any*/) { return false; });
  clean_up(cgroups, supervisor);
}

}  // namespace
}  // namespace sandpool::supervisor

int main() {
  int listens = 0;
  socklen_t size = sizeof listens;
  if (getsockopt(sandpool::supervisor::kListenerFd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) < 0 || listens == 0) {
    std::fputs("sandpool-supervisor is started by sandpoold, and has no use by itself\n", stderr);
    return 2;
  }
  try {
    sandpool::supervisor::run();
    return 0;
  } catch (const std::exception&) {
    return 1;
  }
}
