#include "supervisor/program/children.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <set>
#include <thread>

#include "core/text.h"
#include "io/child.h"

namespace sandpool::supervisor {
namespace {

/// One that takes longer is stuck in the kernel.
constexpr Millis kLongestDying = std::chrono::seconds(10);

bool is_child(pid_t pid) {
  siginfo_t state{};
  return waitid(P_PID, pid, &state, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0;
}

// The list stays open, as no descriptor may be free when it is needed.
std::vector<pid_t> children_but(const std::function<bool(pid_t)>& left_out) {
  static DIR* const processes = opendir("/proc");
  std::vector<pid_t> found;
  if (processes == nullptr) return found;
  rewinddir(processes);
  while (const dirent* entry = readdir(processes)) {
    if (const pid_t pid = std::atoi(entry->d_name); pid > 0 && !left_out(pid) && is_child(pid)) found.push_back(pid);
  }
  return found;
}

uint64_t cpu_used_us(int who) {
  rusage used{};
  getrusage(who, &used);
  return (used.ru_utime.tv_sec + used.ru_stime.tv_sec) * 1'000'000 + used.ru_utime.tv_usec + used.ru_stime.tv_usec;
}

}  // namespace

// The first process of a namespace ends only when all the others have been waited for, so none is waited for alone.
void end_all_children(const std::function<bool(pid_t)>& spare) {
  const TimePoint deadline = Clock::now() + kLongestDying;
  for (std::vector<pid_t> left; !(left = children_but(spare)).empty() && Clock::now() < deadline;) {
    for (const pid_t pid : left) kill(pid, SIGKILL);
    std::this_thread::sleep_for(Millis(1));
    for (const pid_t pid : left) waitpid(pid, nullptr, WNOHANG | __WALL);
  }
}

Children::Child& Children::find(pid_t pid) {
  const auto found = known_.find(pid);
  if (found == known_.end()) throw Failure(Code::not_found, cat("the supervisor has no process ", pid));
  return found->second;
}

pid_t Children::start(Start order, const std::vector<Fd>& files) {
  prctl(PR_SET_THP_DISABLE, order.huge_pages ? 0 : 1, 0, 0, 0);  // for the child to inherit
  io::Invocation invocation{std::move(order.argv), std::move(order.env), std::move(order.folder), {}};
  invocation.own_session = order.own_session;
  for (const Fd& file : files) invocation.fds.push_back(file.get());
  io::Child child(invocation);
  known_[child.pid()];
  child.let_go();
  return child.pid();
}

void Children::claim(pid_t pid) {
  if (!is_child(pid)) throw Failure(Code::unavailable, "the process that answered is not the supervisor's child");
  if (!known_.try_emplace(pid).second) throw Failure(Code::unavailable, "the process that answered is not new");
  strays_.erase(pid);
}

void Children::keep(Holding holding, std::vector<Fd> files) {
  Child& child = find(static_cast<pid_t>(holding.pid));
  child.files = files_.add(holding.names, std::move(files));
  child.holding = std::move(holding);
}

std::pair<Holding, std::vector<int>> Children::describe(pid_t pid) {
  const Child& child = find(pid);
  std::vector<int> files;
  files.reserve(child.holding.names.size());
  for (const std::string& name : child.holding.names) files.push_back(child.files.at(name)->get());
  return {child.holding, files};
}

Fd Children::open_memory(pid_t pid) {
  find(pid);
  return open_file(cat("/proc/", pid, "/mem"), O_RDONLY);
}

// The daemon has usually seen it end. Otherwise it becomes a stray, so that no request waits for it.
Ended Children::end(pid_t pid) {
  find(pid);
  known_.erase(pid);
  kill(pid, SIGKILL);
  int status = SIGKILL;
  waitpid(pid, &status, WNOHANG | __WALL);
  return {static_cast<uint64_t>(status), cpu_used_us(RUSAGE_SELF) + cpu_used_us(RUSAGE_CHILDREN)};
}

std::vector<uint64_t> Children::pids() const {
  std::vector<uint64_t> all;
  all.reserve(known_.size());
  for (const auto& entry : known_) all.push_back(entry.first);
  return all;
}

void Children::end_strays() {
  std::map<pid_t, TimePoint> left;
  for (const pid_t pid : children_but([this](pid_t one) { return known_.contains(one); })) {
    const TimePoint since = strays_.try_emplace(pid, Clock::now()).first->second;
    if (elapsed(since) >= kLongestUnclaimed) kill(pid, SIGKILL);
    if (elapsed(since) < kLongestZombie || waitpid(pid, nullptr, WNOHANG | __WALL) == 0) left.emplace(pid, since);
  }
  strays_ = std::move(left);
}

void Children::end_unwanted() {
  std::set<pid_t> wanted;
  for (const auto& [pid, child] : known_) {
    const auto journal = child.files.find(kJournalFile);
    if (char first = 0; journal != child.files.end() && pread(journal->second->get(), &first, 1, 0) == 1 && first != 0)
      wanted.insert({pid, static_cast<pid_t>(child.holding.needs)});
  }
  std::erase_if(known_, [&](const auto& entry) { return !wanted.contains(entry.first); });
  end_all_children([this](pid_t pid) { return known_.contains(pid); });
  strays_.clear();
}

}  // namespace sandpool::supervisor
