// A fork server and its clones, as the daemon's children.
#pragma once

#include <future>
#include <mutex>
#include <set>
#include <thread>

#include "jail/jail.h"

namespace sandpool::jail::forks {

/// The kernel ties a child to the thread that started it, and a clone to its server's thread. So a family has a thread
/// of its own, and must be kept for as long as any of its processes is wanted. All of this blocks.
class Family : public std::enable_shared_from_this<Family> {
 public:
  Family(const Jail& jail, const ResourceLimits& bounds) : cgroup_(jail.make_cgroup(bounds)) {}
  Family(const Family&) = delete;
  Family& operator=(const Family&) = delete;
  /// Ends whatever is left: the first process of the server's PID namespace, and any that the server made unasked.
  ~Family();

  /// Once. `start` runs on the family's thread, and is given the server's cgroup.
  std::unique_ptr<io::Child> start_server(const std::function<std::unique_ptr<io::Child>(const Cgroup*)>& start);
  /// Throws Failure if that process has been claimed already. The claim, which keeps the family, ends with the result.
  std::shared_ptr<void> claim(pid_t clone);

 private:
  std::unique_ptr<Cgroup> cgroup_;
  Fd children_;  ///< The thread's list of them. It is open from the start, as no descriptor may be free at the end.
  std::mutex mutex_;
  std::set<pid_t> claimed_;
  std::promise<void> ended_;
  std::jthread thread_;
};

}  // namespace sandpool::jail::forks
