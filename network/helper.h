// The process of a guest's network helper, sandpool-net, in its jail.
#pragma once

#include "jail/jail.h"

namespace sandpool::network {

/// It can use the sockets that it is given, but make none, and aim none elsewhere.
jail::Policy helper_policy();

/// Making and destroying one both block.
struct Helper {
  explicit Helper(const jail::Jail& jail);

  // The daemon's ends of the descriptors in questions.h. The last two do not block.
  Fd frames;
  Fd dials;
  Fd lookups;
  std::unique_ptr<jail::Cgroup> cgroup;
  std::unique_ptr<io::Child> child;  // after its cgroup, so that it ends first
};

}  // namespace sandpool::network
