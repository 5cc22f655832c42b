// One file's part of a patch, in the form that `git apply` takes.
#pragma once

#include <sys/types.h>

#include <string>

#include "guest/workspace/notes.h"

namespace sandpool::guest::workspace {

struct Version {
  std::string file;
  mode_t mode = 0;  ///< That of a plain file or a link, or 0 if there is neither.
};

/// To stdout, and nothing if they are the same to git. If both exist, they are of one kind. Throws Failure.
void write_patch(const Notes& notes, const std::string& path, const Version& before, const Version& after);

}  // namespace sandpool::guest::workspace
