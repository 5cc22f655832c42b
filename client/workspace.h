// Sends a folder to the daemon as a workspace, unless it has that already.
#pragma once

#include "client/client.h"

namespace sandpool {

/// Of a git repository, a workspace has the tracked files, the others that git does not ignore, and the history. This
/// adjusts that. A pattern is like a line of a .gitignore in the folder.
struct WorkspaceFiles {
  bool ignored = false;              ///< Also all the files that git ignores.
  std::vector<std::string> include;  ///< Also those of them that match.
  std::vector<std::string> exclude;  ///< None that match, in any folder. ".git" leaves out the history.
};

/// Returns the name for `acquire`. Links are sent as links and never followed, whatever happens to the folder
/// meanwhile. `on_sending` is called first if it has to be sent.
std::string send_workspace(
    Client& client, const std::string& folder, const WorkspaceFiles& files,
    const std::function<void()>& on_sending = [] {});

inline std::string send_workspace(
    Client& client, const std::string& folder, const std::function<void()>& on_sending = [] {}) {
  return send_workspace(client, folder, WorkspaceFiles(), on_sending);
}

}  // namespace sandpool
