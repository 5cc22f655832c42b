// Chooses what of a folder is sent as a workspace.
#pragma once

#include "client/workspace.h"
#include "client/workspace/git.h"
#include "client/workspace/listing.h"
#include "client/workspace/repository.h"

namespace sandpool {

class Selection {
 public:
  /// Throws `bad_request` for a pattern that could never match, or is plainly a mistake.
  Selection(const Fd& root, const WorkspaceFiles& files);

  /// The folder's own files that are sent. Call it once, before the others.
  void walk(const folders::Visit& visit);
  /// It differs whenever what is made below would, for the same files.
  std::string state() const;

  /// The new .git of one repository. Its two paths in the workspace are empty or end with a slash.
  struct GitFolder {
    std::string repository;
    std::string path;
    std::string made;  ///< Where it is on the host.
    std::string prefix;
    std::string history;
    bool needs_earlier_packs = false;
  };

  std::vector<GitFolder> make_git_folders(const Listing& earlier, OldObjects old_objects);
  /// After that. Gives a folder that has the notes for the patch.
  std::string make_notes();
  /// A temporary folder.
  const std::string& scratch();

 private:
  struct Folder {
    std::string path;  ///< Empty, or it ends with a slash.
    git::Repository* repository = nullptr;
    size_t repository_start = 0;  ///< How much of the path leads to that.
    Ignores rules;
    Ignores sent_rules;  ///< Those that the sandbox may see.
    Ignores includes;
    Ignores excludes;
    bool ignored = false;
    bool included = false;
    bool sent = true;    ///< Otherwise it is only searched for what `includes` names.
    bool noted = false;  ///< It is in `ignored_`, or a folder above it is.
  };

  void walk(const Fd& opened, Folder folder, const folders::Visit& visit);
  void consider(const Fd& opened, const Folder& folder, const folders::Found& found, const folders::Visit& visit);
  void enter_repository_above(Folder& root);
  void enter_repository(Folder& folder, const Fd& top, bool bare, const std::string& prefix = "");
  std::string notes() const;

  const Fd& root_;
  Folder first_;
  std::optional<git::TemporaryFolder> scratch_;
  std::map<std::string, git::Repository> repositories_;
  std::vector<std::string> ignored_;
  std::map<std::string, std::string> unsent_rules_;  ///< By folder, each .gitignore that may not be sent itself.
};

}  // namespace sandpool
