// What each descriptor of a parked QEMU is for, so that a clone can get one of its own in the same place.
#pragma once

#include <vector>

#include "core/fd.h"

namespace sandpool::vmm::qemu {

struct Descriptor {
  enum class Role { unused, console, control, listener, channel, lane, root, scratch, workspace, event, signal, epoll };

  Role role = Role::unused;
  /// An event's count, or the signals that are read.
  uint64_t value = 0;
};

/// By number. Throws Failure for one that cannot be replaced.
std::vector<Descriptor> descriptors_of(pid_t qemu);
/// A new one, for the roles from `event` on.
Fd make_like(const Descriptor& original);

}  // namespace sandpool::vmm::qemu
