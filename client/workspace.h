// Gives sandboxes a folder as their workspace, keeps that up to date, and brings their commits home.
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
/// meanwhile. It sends only what the daemon lacks, and calls `on_sending` first if there is any.
std::string send_workspace(
    Client& client, const std::string& folder, const WorkspaceFiles& files,
    const std::function<void()>& on_sending = [] {});

inline std::string send_workspace(
    Client& client, const std::string& folder, const std::function<void()>& on_sending = [] {}) {
  return send_workspace(client, folder, WorkspaceFiles(), on_sending);
}

/// Brings a running sandbox's workspace up to date with the folder. What the sandbox has added stays. If both have
/// changed a file, this changes nothing and throws `conflict`, unless `force` is set. So it does for another folder
/// than the last. `files` must have all that it had then.
protocol::Updated sync_workspace(Client& client, const std::string& sandbox, const std::string& folder,
                                 const WorkspaceFiles& files = {}, bool force = false);

/// Whether the checkpoint or the template of these terms has a workspace already.
bool source_has_workspace(Client& client, const protocol::LeaseTerms& terms);
/// With `send_workspace`, or with `sync_workspace` if the source has a workspace.
protocol::Acquired acquire_with_workspace(Client& client, protocol::Acquire terms, const std::string& folder,
                                          const WorkspaceFiles& files = {});

struct FetchOptions {
  std::string repository = ".";       ///< On the host.
  std::optional<std::string> branch;  ///< By default "sandpool/" and the sandbox's name, or the start of its id.
  std::string revision = "HEAD";
  std::optional<std::string> cwd;  ///< The repository in the sandbox, by default its workspace.
  bool force = false;              ///< Replace a branch that has other commits.
};

struct Fetched {
  std::string branch;
  std::string commit;
  uint64_t commits = 0;  ///< Those that the repository did not have.
};

/// Brings the sandbox's commits into the repository as a branch, and changes nothing else there.
Fetched fetch_commits(Client& client, const std::string& sandbox, const FetchOptions& options = {});

}  // namespace sandpool
