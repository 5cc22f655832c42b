// Brings a workspace up to date with its folder on the host, and leaves what the guest has added.
#pragma once

#include <sys/types.h>

#include <string>

namespace sandpool::guest::workspace {

/// Writes the listing of the files that the workspace was last given to stdout. Throws Failure.
void write_listing();

struct Update {
  uid_t uid = 0;
  gid_t gid = 0;
  std::string since;    ///< The version that the changes start from.
  std::string working;  ///< The workspace, where it can be written.
  bool force = false;
};

/// Reads the changes from stdin, and writes how many files it has written and removed to stdout. Throws `conflict`,
/// having changed nothing, if that would undo the guest's own work. After any other Failure it can be repeated.
void apply_update(const Update& update);

}  // namespace sandpool::guest::workspace
