// What the client has noted of the host's repositories, so that their git takes the patch.
#pragma once

#include <map>
#include <set>

#include "core/ignores.h"

namespace sandpool::guest::workspace {

struct Notes {
  bool exist = false;
  /// From the top of the host's repository to the workspace.
  std::string prefix;
  bool sha256 = false;
  /// The folder of each, with the rules that do not come from its own files.
  std::map<std::string, Ignores> repositories;
  /// What was sent although git ignores it.
  std::set<std::string> ignored;
  /// By folder, each .gitignore that is ignored or excluded itself.
  std::map<std::string, std::string> rules;
  /// The id of a file once the host's git has filtered it, or "lfs".
  std::map<std::string, std::string> cleaned;
};

/// From what was last given, which the guest's own work cannot change. Throws Failure.
Notes read_notes();

/// Call before the overlay is mounted. A .git that only carries the notes would be taken for a broken repository.
void hide_lone_notes();

}  // namespace sandpool::guest::workspace
