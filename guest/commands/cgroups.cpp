#include "guest/commands/cgroups.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <set>

#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"
#include "core/units.h"
#include "guest/commands/timeout.h"
#include "guest/counters.h"

namespace sandpool::guest {
namespace {

constexpr uint64_t kAgentReserve = 16 * kMiB;
constexpr uint64_t kMemoryPerTask = 256 * kKiB;
constexpr uint64_t kMostTasks = 30000;

}  // namespace

void freeze_commands(bool frozen) {
  Timeout::suspend_all(frozen);
  static bool now = false;
  if (std::exchange(now, frozen) == frozen) return;
  const Fd setting(open(cat(kCommandsCgroup, "/cgroup.freeze").c_str(), O_WRONLY | O_CLOEXEC));
  if (setting) std::ignore = write(setting.get(), frozen ? "1" : "0", 1);
}

Cgroup::Cgroup(std::string path, bool unified) : path_(std::move(path)), unified_(unified) {
  make_folders(path_, 0755);
  procs_ = open_file(path_ + "/cgroup.procs", O_WRONLY);
  population_ = open_file(path_ + (unified_ ? "/cgroup.events" : "/pids.current"), O_RDONLY);
  if (unified_) memory_events_ = open_file(path_ + "/memory.events", O_RDONLY);
}

Cgroup::Use Cgroup::use() const {
  if (!unified_ && access(path_.c_str(), F_OK) != 0) return Use::unknown;
  const auto populated = counter(population_, unified_ ? "populated " : "");
  if (!populated) return Use::unknown;
  return *populated != 0 ? Use::populated : Use::empty;
}

std::vector<pid_t> Cgroup::members() const {
  std::vector<pid_t> pids;
  try {
    const std::string text = read_text(path_ + "/cgroup.procs");
    for (const std::string_view line : split(text, '\n')) {
      if (const pid_t pid = std::atoi(std::string(line).c_str()); pid > 1) pids.push_back(pid);
    }
  } catch (const Failure&) {
    // A cgroup that a command has removed was empty.
  }
  return pids;
}

uint64_t Cgroup::all_oom_kills() const {
  return guard_kills_ + (unified_ ? counter(memory_events_, "oom_kill ").value_or(0) : 0);
}

void Cgroup::kill_for_memory(pid_t member) { guard_kills_ += kill(member, SIGKILL) == 0 ? 1 : 0; }

void Cgroup::admit(pid_t process) const {
  const std::string number = cat(process);
  std::ignore = write(procs_.get(), number.data(), number.size());
}

Fd Cgroup::open_setting(const char* name, int flags) const {
  return Fd(open(cat(path_, "/", name).c_str(), flags | O_CLOEXEC));
}

void Cgroup::write_setting(const char* name, std::string_view value) const {
  const Fd file = open_setting(name, O_WRONLY);
  if (file) std::ignore = write(file.get(), value.data(), value.size());
}

void Cgroup::kill_all() {
  if (unified_) return write_setting("cgroup.kill", "1");
  if (!std::exchange(closed_, true)) write_setting("pids.max", "0");
  // Each call waits its turn behind every busy process, so they go a group at a time where they can.
  std::set<pid_t> groups;
  for (const pid_t pid : members()) {
    if (shares_group) {
      kill(pid, SIGKILL);
    } else if (const pid_t group = getpgid(pid); group > 1 && groups.insert(group).second) {
      kill(-group, SIGKILL);
    }
  }
}

void Cgroup::set_aside(bool aside) {
  if (std::exchange(aside_, aside) != aside) write_setting("cgroup.freeze", aside ? "1" : "0");
}

void Cgroup::reopen() {
  set_aside(false);
  standing_by = shares_group = false;
  earlier_oom_kills_ = all_oom_kills();
  if (std::exchange(closed_, false)) write_setting("pids.max", cat(kMostTasks));
}

Cgroups::Cgroups(const Platform& platform) : own_kernel_(platform.own_kernel) { set_up_parent(); }

void Cgroups::set_up_parent() const {
  const std::string parent(kCommandsCgroup);
  if (!make_folders(parent, 0755) || !own_kernel_) return;
  const uint64_t memory = memory_figure("MemAvailable") - kAgentReserve;
  // The cpu controller makes all commands together one competitor of the agent.
  write_text(parent_path(parent) + "/cgroup.subtree_control", "+memory +pids +cpu");
  write_text(parent + "/cgroup.subtree_control", "+memory");
  write_text(parent + "/memory.max", cat(memory));
  write_text(parent + "/pids.max", cat(std::min(memory / kMemoryPerTask, kMostTasks)));
}

bool Cgroups::any_populated() const {
  return std::ranges::any_of(all_, [](const Cgroup& one) { return one.use() == Cgroup::Use::populated; });
}

void Cgroups::set_aside(bool aside) {
  for (Cgroup& one : all_) one.set_aside(aside && one.use() == Cgroup::Use::populated);
}

void Cgroups::get_ready() {
  const auto runs_code = [](const Cgroup& one) { return !one.standing_by && one.use() == Cgroup::Use::populated; };
  if (ready_ == nullptr && std::ranges::none_of(all_, runs_code)) ready_ = find_empty();
}

Cgroup* Cgroups::find_empty() {
  for (size_t left = spare_.size(); left > 0; --left) {
    Cgroup* cgroup = spare_.back();
    spare_.pop_back();
    const Cgroup::Use use = cgroup->use();
    if (use == Cgroup::Use::empty) {
      cgroup->reopen();
      return cgroup;
    }
    if (use == Cgroup::Use::populated) {
      spare_.push_front(cgroup);
    } else {
      all_.remove_if([&](const Cgroup& one) { return &one == cgroup; });
    }
  }
  set_up_parent();
  return &all_.emplace_back(cat(kCommandsCgroup, "/", ++made_), own_kernel_);
}

void Cgroups::kill_largest() {
  uint64_t most = 0;
  std::pair<Cgroup*, pid_t> largest{};
  for (Cgroup& cgroup : all_) {
    for (const pid_t pid : cgroup.members()) {
      const uint64_t pages =
          counter(Fd(open(cat("/proc/", pid, "/statm").c_str(), O_RDONLY | O_CLOEXEC)), " ").value_or(0);
      if (pages > most) largest = {&cgroup, pid};
      most = std::max(most, pages);
    }
  }
  if (most > 0) largest.first->kill_for_memory(largest.second);
}

}  // namespace sandpool::guest
