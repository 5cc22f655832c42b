// What the agent's program does when the agent runs it as a command, so that an image needs neither tar nor git.
#pragma once

#include <string>
#include <vector>

namespace sandpool::guest::workspace {

inline constexpr const char* kToolPath = "/proc/1/exe";

inline constexpr int kConflictExit = 3;

/// `unpack UID GID FOLDER` unpacks the tar archive on stdin. `diff` and `diff-all` write a patch to stdout, and
/// `list` the listing. `update` and `overwrite` take `UID GID SINCE WORKING`, as in update.h. Returns the exit code.
int run_tool(const std::vector<std::string>& arguments);

/// Throws Failure. With `ignored`, the files that git ignores are in the patch too.
void write_changes(bool ignored);

}  // namespace sandpool::guest::workspace
