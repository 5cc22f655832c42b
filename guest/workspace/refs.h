// The refs of a git folder, read and written without git, which an image may lack.
#pragma once

#include <map>
#include <string>

namespace sandpool::guest::workspace {

/// The id that each names. Symbolic refs are left out.
using Refs = std::map<std::string, std::string>;

/// `git_folder` ends with a slash.
Refs read_refs(const std::string& git_folder);

/// Replaces the refs that came from the host, as they were `before`, with those that it has `now`. The guest's own refs
/// stay, and so does any commit that it has moved one of the host's to, below refs/before-sync/.
void replace_hosts_refs(const std::string& git_folder, const Refs& before, const Refs& now);

}  // namespace sandpool::guest::workspace
