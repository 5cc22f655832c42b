// The daemon's end of a fork server: parking it, and getting a jailed clone from it. All of this blocks.
#pragma once

#include "jail/forks/family.h"
#include "jail/forks/inspection.h"

namespace sandpool::jail::forks {

/// What a server needs beyond what its clones may do.
Policy allow_forking(Policy policy);

class Server {
 public:
  struct Clone {
    std::shared_ptr<Family> family;  ///< It must outlast the child.
    std::unique_ptr<io::Child> child;
  };

  /// `clones` is the confinement of each clone. The server's own differs by its `rules`.
  Server(Confinement clones, std::shared_ptr<const Rules> rules, supervisor::Supervisor& parent);

  /// The invocation must leave `kServerFd` free. The server lives no longer than this object.
  std::unique_ptr<io::Child> start(io::Invocation invocation);
  /// Stops its threads for good.
  void park(pid_t pid);
  /// Next. It takes all files out of the server's root, and those that are open lose their names.
  void prepare_to_fork(pid_t pid);
  /// Any thread may then call this. The clone gets `invocation.fds`, and has been inspected from outside. It does
  /// nothing until `control_fd` has input.
  Clone fork(const io::Invocation& invocation, int control_fd, const Cgroup& cgroup) const;

 private:
  void use_huge_pages(pid_t pid) const;

  Confinement confinement_;
  std::shared_ptr<const Rules> rules_;
  supervisor::Supervisor& parent_;
  std::shared_ptr<Family> family_;
  Fd socket_;
  std::optional<Inspection> inspection_;
};

}  // namespace sandpool::jail::forks
