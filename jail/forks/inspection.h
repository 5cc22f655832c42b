// A clone confines itself. The daemon takes nobody's word for that, and asks the kernel.
#pragma once

#include "jail/jail.h"

namespace sandpool::jail::forks {

class Inspection {
 public:
  /// Notes what its clones must differ from. Throws Failure if they would share memory that can be written.
  Inspection(const Jail& jail, pid_t server);

  /// Throws Failure unless the clone has every layer that the jail has, and no descriptor but `given`. Landlock alone
  /// cannot be seen from outside.
  void require_jailed(pid_t clone, const Cgroup& cgroup, std::span<const int> given) const;

 private:
  void require_own_namespaces(const Fd& process) const;

  const Jail& jail_;
  uint64_t filters_ = 0;
  std::vector<ino_t> namespaces_;
};

}  // namespace sandpool::jail::forks
