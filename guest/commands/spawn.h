// Starts one command's process, finding its program and reporting failure as a shell would.
#pragma once

#include <array>

#include "guest/users.h"

namespace sandpool::guest {

/// With the variables that every command has.
protocol::StringMap environment_for(protocol::StringMap env, const User& user);

struct Spawned {
  pid_t pid = 0;
  pid_t own_pid = 0;  ///< In its own PID namespace.
};

/// A terminal on stdin becomes its controlling one if `on_terminal`. Its own pid is none of those that are `taken`.
/// Throws Failure if nothing was run. A program that cannot be found or run is not such a failure: the process says
/// so on its stderr, and exits with 127 or 126.
Spawned spawn(const protocol::Command& command, const User& user, const std::array<int, 3>& stdio, int cgroup_entrance,
              bool on_terminal, const std::vector<pid_t>& taken);

}  // namespace sandpool::guest
