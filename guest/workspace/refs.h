// Brings the host's changes to a repository's refs into the guest's. The image needs no git for that.
#pragma once

#include <string>

namespace sandpool::guest::workspace {

/// The three versions of one. Each ends with a slash, or is empty if that version has no repository.
struct GitFolders {
  std::string incoming;
  std::string given;
  std::string working;
};

/// Whether the host's HEAD and index take the place of the guest's.
bool should_replace_head(const GitFolders& git, bool has_new_index);
/// Whether that would leave commits of the guest's behind, or break off its merge or rebase.
bool would_drop_commits(const GitFolders& git);
/// Changes the refs that the host has changed. Any commit of the guest's that loses its ref gets one below
/// refs/before-sync/.
void update_refs(const GitFolders& git, bool replaces_head);

}  // namespace sandpool::guest::workspace
