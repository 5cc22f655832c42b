// Starts one command's process, finding its program and reporting failure as a shell would.
#pragma once

#include <array>

#include "guest/users.h"

namespace sandpool::guest {

/// With the variables that every command has.
protocol::StringMap environment_for(protocol::StringMap env, const User& user);

/// /bin/bash if the image has it, and otherwise /bin/sh.
const char* usual_shell();
/// A `shell_argv` becomes the command line of the `usual_shell`, and any other stays as it is.
protocol::Strings direct_argv(const protocol::Strings& argv);

/// What become a command's descriptors 0 to 3. The last is -1 unless it has a use.
using Streams = std::array<int, 4>;

struct Spawned {
  pid_t pid = 0;
  pid_t own_pid = 0;  ///< In its own PID namespace.
};

/// A terminal on stdin becomes its controlling one if `on_terminal`. Its own pid is none of those that are `taken`.
/// Throws Failure if nothing was run. A program that cannot be found or run is not such a failure: the process says
/// so on its stderr, and exits with 127 or 126.
Spawned spawn(const protocol::Command& command, const User& user, Streams streams, int cgroup_entrance,
              bool on_terminal, const std::vector<pid_t>& taken);

}  // namespace sandpool::guest
