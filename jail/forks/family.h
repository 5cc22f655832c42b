// What a fork server and its clones have in common. All of this blocks.
#pragma once

#include "jail/jail.h"

namespace sandpool::jail::forks {

/// It must be kept for as long as the server or any clone is wanted. Its end kills whatever the server made unasked.
class Family {
 public:
  static constexpr std::string_view kKind = "family";

  Family(const Jail& jail, const ResourceLimits& bounds, supervisor::Supervisor& parent)
      : jail_(jail), parent_(parent), bounds_(bounds), cgroup_(jail.make_cgroup(bounds, &parent)) {}
  /// Takes over one whose clones have outlived a daemon. It has no server any more.
  Family(const Jail& jail, const supervisor::Survivor& first, supervisor::Supervisor& parent);

  /// Once.
  std::unique_ptr<io::Child> start_server(const io::Invocation& invocation, const Rules* rules);
  /// The first process of the server's PID namespace, without which no clone lives. 0 if there is no such namespace.
  pid_t first_pid() const { return first_ ? first_->pid() : 0; }
  const Cgroup& cgroup() const { return *cgroup_; }

 private:
  const Jail& jail_;
  supervisor::Supervisor& parent_;
  ResourceLimits bounds_;
  std::unique_ptr<Cgroup> cgroup_;
  std::unique_ptr<io::Child> first_;  // after its cgroup, so that it ends first
};

}  // namespace sandpool::jail::forks
