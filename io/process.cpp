#include "io/process.h"

#include <dirent.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <ctime>
#include <memory>
#include <thread>

#include "core/error.h"
#include "core/fd.h"
#include "core/paths.h"
#include "core/text.h"

namespace sandpool::io {
namespace {

uint64_t number_in(std::string_view text) { return std::strtoull(std::string(text).c_str(), nullptr, 10); }

/// The kernel's `sched_attr`, which the C library does not declare.
struct Scheduling {
  uint32_t size = sizeof(Scheduling);
  uint32_t policy = SCHED_OTHER;
  uint64_t flags = 0;
  int32_t nice = 0;
  uint32_t priority = 0;
  uint64_t slice_ns = 0;
  uint64_t deadline = 0;
  uint64_t period = 0;

  bool apply_to(pid_t thread) const { return syscall(SYS_sched_setattr, thread, this, 0) == 0; }
};

Scheduling usual_scheduling() { return {.nice = getpriority(PRIO_PROCESS, getpid())}; }

// Not the idle class. Linux wakes a client on a core that runs only such threads, and if the client is in another
// session or cgroup, then makes it wait there. The short slice ends any other wait soon; before 6.12 it is ignored.
constexpr Scheduling kYielding{.policy = SCHED_BATCH, .nice = 19, .slice_ns = 100'000};

bool can_regain_priority() {
  static const bool can = [] {
    rlimit limit{};
    getrlimit(RLIMIT_NICE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NICE, &limit);
    bool returned = false;
    std::thread([&] { returned = kYielding.apply_to(0) && usual_scheduling().apply_to(0); }).join();
    return returned;
  }();
  return can;
}

}  // namespace

std::string text_or_nothing(const std::string& path) {
  try {
    return read_text(path);
  } catch (const Failure&) {
    return {};
  }
}

Usage usage_of(pid_t pid) {
  clockid_t clock = 0;
  timespec used{};
  if (pid == 0 || clock_getcpuclockid(pid, &clock) != 0 || clock_gettime(clock, &used) != 0) return {};
  const std::string figures = text_or_nothing(cat("/proc/", pid, "/statm"));
  const auto pages = split(figures, ' ');  // mapped, resident, shared
  if (pages.size() < 3) return {};
  return {std::chrono::seconds(used.tv_sec) + std::chrono::nanoseconds(used.tv_nsec),
          (number_in(pages[1]) - number_in(pages[2])) * sysconf(_SC_PAGESIZE)};
}

// Counting pages takes long. But each page of its own costs it a fault, so that is needed only after many of those.
std::function<Usage()> gauge_of_fork(pid_t pid) {
  constexpr uint64_t kFaultsPerCount = 4096;
  struct Count {
    std::atomic<uint64_t> faults = 0;
    std::atomic<uint64_t> memory = 0;
  };
  return [pid, last = std::make_shared<Count>()] {
    Usage usage = usage_of(pid);
    const std::string figures = text_or_nothing(cat("/proc/", pid, "/stat"));
    const auto fields = split(std::string_view(figures).substr(figures.rfind(')') + 1), ' ');
    if (fields.size() < 9) return Usage();
    const uint64_t faults = number_in(fields[8]);
    if (faults - last->faults >= kFaultsPerCount) {
      constexpr std::string_view kField = "Private_Dirty:";
      const std::string pages = text_or_nothing(cat("/proc/", pid, "/smaps_rollup"));
      last->memory = number_in(pages.substr(std::min(pages.size(), pages.find(kField) + kField.size()))) * kKiB;
      last->faults = faults;
    }
    usage.memory = std::min(usage.memory, last->memory + (faults - last->faults) * sysconf(_SC_PAGESIZE));
    return usage;
  };
}

std::chrono::nanoseconds cpu_of_ended_children() {
  rusage used{};
  getrusage(RUSAGE_CHILDREN, &used);
  return std::chrono::seconds(used.ru_utime.tv_sec + used.ru_stime.tv_sec) +
         std::chrono::microseconds(used.ru_utime.tv_usec + used.ru_stime.tv_usec);
}

std::vector<pid_t> threads_of(pid_t pid) {
  std::vector<pid_t> threads;
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(cat("/proc/", pid, "/task").c_str()), closedir);
  while (const dirent* entry = listing ? readdir(listing.get()) : nullptr) {
    if (const auto thread = static_cast<pid_t>(number_in(entry->d_name)); thread != 0) threads.push_back(thread);
  }
  return threads;
}

std::vector<pid_t> family_of(pid_t pid) {
  std::vector<pid_t> family{pid};
  for (size_t i = 0; i < family.size(); ++i) {
    for (const pid_t thread : threads_of(family[i])) {
      const std::string children = text_or_nothing(cat("/proc/", family[i], "/task/", thread, "/children"));
      for (const std::string_view child : split(children, ' ')) {
        if (number_in(child) != 0) family.push_back(static_cast<pid_t>(number_in(child)));
      }
    }
  }
  return family;
}

uint64_t host_memory() {
  uint64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const std::string groups = text_or_nothing("/proc/self/cgroup");
  for (const std::string_view line : split(groups, '\n')) {
    const bool unified = line.starts_with("0::/");
    if (!unified && line.find(":memory:/") == std::string_view::npos) continue;
    for (std::string path(line.substr(line.find('/')));; path = parent_path(path)) {
      const uint64_t limit =
          number_in(text_or_nothing(unified ? cat("/sys/fs/cgroup", path, "/memory.max")
                                            : cat("/sys/fs/cgroup/memory", path, "/memory.limit_in_bytes")));
      if (limit > 0) memory = std::min(memory, limit);
      if (parent_path(path) == path) break;
    }
  }
  return memory;
}

uint32_t usable_cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                             : std::max(1U, std::thread::hardware_concurrency());
}

std::string yield_problem() {
  if (can_regain_priority()) return {};
  return "refill competes with leased sandboxes for the CPU, as this user may not restore a process's priority; give "
         "it a nice limit of 0 (`nice 0` in limits.conf, or LimitNICE=+0 in a systemd unit)";
}

// A thread that starts meanwhile inherits its maker's old class, so this goes on until a pass changes nothing.
void yield_cpu(pid_t pid, bool yielding, bool family) {
  Scheduling wanted = yielding && can_regain_priority() ? kYielding : usual_scheduling();
  const int policy = wanted.policy = yielding ? SCHED_BATCH : SCHED_OTHER;
  bool changed = true;
  for (int pass = 0; pass < 4 && std::exchange(changed, false); ++pass) {
    for (const pid_t process : family ? family_of(pid) : std::vector{pid}) {
      for (const pid_t thread : threads_of(process)) {
        if (sched_getscheduler(thread) != policy) changed = wanted.apply_to(thread) || changed;
      }
    }
  }
}

void wake_promptly() {
  constexpr uint64_t kResetOnFork = 1;
  Scheduling wanted = usual_scheduling();
  wanted.flags = kResetOnFork;
  wanted.slice_ns = kYielding.slice_ns;
  // That flag would also take a raised priority from its children, and an operator's own policy is left alone.
  if (wanted.nice >= 0 && sched_getscheduler(0) == SCHED_OTHER) wanted.apply_to(0);
}

bool has_own_filter(pid_t pid, unsigned given) {
  const auto filters = [](const std::string& thread) {
    constexpr std::string_view kField = "Seccomp_filters:";
    const std::string status = text_or_nothing(cat("/proc/", thread, "/status"));
    const size_t at = status.find(kField);
    return at == std::string::npos ? 0 : number_in(status.substr(at + kField.size()));
  };
  const uint64_t inherited = filters("self") + given;
  return std::ranges::any_of(threads_of(pid),
                             [&](pid_t thread) { return filters(cat(pid, "/task/", thread)) > inherited; });
}

}  // namespace sandpool::io
