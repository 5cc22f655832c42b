// Starts one command's process, finding its program and reporting failure as a shell would.
#pragma once

#include <array>

#include "guest/users.h"

namespace sandpool::guest {

/// Throws Failure if nothing was run. A program that cannot be found or run is not such a failure: the process says
/// so on its stderr, and exits with 127 or 126.
pid_t spawn(const protocol::Command& command, const User& user, const std::array<int, 3>& stdio, int cgroup_entrance);

}  // namespace sandpool::guest
