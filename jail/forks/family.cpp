#include "jail/forks/family.h"

namespace sandpool::jail::forks {

Family::Family(const Jail& jail, const supervisor::Survivor& first, supervisor::Supervisor& parent)
    : jail_(jail),
      parent_(parent),
      cgroup_(std::make_unique<Cgroup>(supervisor::from_label<CgroupPaths>(first.label))),
      first_(parent.take_over(first.pid)) {}

std::unique_ptr<io::Child> Family::start_server(const io::Invocation& invocation, const Rules* rules) {
  auto server = jail_.start(invocation, rules, bounds_, cgroup_.get(), &parent_, &first_);
  if (first_) parent_.keep(first_->pid(), {std::string(kKind), supervisor::to_label(cgroup_->paths())});
  return server;
}

}  // namespace sandpool::jail::forks
