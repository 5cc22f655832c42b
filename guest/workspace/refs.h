// Brings the host's changes to a repository's refs into the guest's. Only a guest that has made commits needs git.
#pragma once

#include <map>
#include <string>

namespace sandpool::guest::workspace {

/// The id that each names. Symbolic refs are left out.
using Refs = std::map<std::string, std::string>;

/// One version of a repository, as it was when this was made.
struct GitFolder {
  /// The path ends with a slash, or is empty if that version has no repository.
  explicit GitFolder(std::string its_path);

  std::string path;
  Refs refs;
  std::string head;
  std::string commit;  ///< The one that `head` leads to.
};

struct GitFolders {
  GitFolder incoming;
  GitFolder given;
  GitFolder working;
};

/// Whether the host's HEAD and index take the place of the guest's.
bool should_replace_head(const GitFolders& git, bool has_new_index);
/// Whether that would leave commits of the guest's behind, or break off its merge or rebase.
bool would_drop_commits(const GitFolders& git);
/// Changes the refs that the host has changed. Any commit of the guest's that loses its ref gets one below
/// refs/before-sync/.
void update_refs(const GitFolders& git, bool replaces_head);

}  // namespace sandpool::guest::workspace
