// One git repository of a workspace: what it tracks and ignores, and the .git that a sandbox gets for it.
//
// Git never works in the user's own repository. It gets a stand-in, with copies of the refs and the index and none of
// the configuration, so there is no command that it could be told to run and nowhere to fetch from. Only objects are
// read in place, and those can be reached only by their hashes.
#pragma once

#include <set>
#include <unordered_map>
#include <unordered_set>

#include "client/workspace/folders.h"
#include "client/workspace/git_config.h"
#include "client/workspace/git_index.h"
#include "client/workspace/listing.h"
#include "core/ignores.h"

namespace sandpool::git {

/// Whether it has what git looks for in a .git, or in a bare repository.
bool is_git_folder(const Fd& folder);
bool is_bare_repository(const Fd& folder);

class Repository {
 public:
  struct Source {
    const Fd& top;  ///< The folder that has the .git, or the bare repository.
    bool bare = false;
    std::string prefix;  ///< From there to the part that is sent. It is empty or ends with a slash.
    /// The rules of a repository around it.
    const Ignores& rules;
    const Ignores& sent_rules;
    bool with_history = true;
    /// Nothing needs to be known of it, so git is not asked.
    bool unread = false;
    /// It lies in another repository, whose git takes a .git that leads nowhere for an ordinary file.
    bool nested = false;
  };

  /// `scratch` is a folder to make and use.
  Repository(const Source& source, std::string scratch);

  /// A path from the part that is sent. That of a folder ends with a slash.
  bool tracks(const std::string& path) const { return tracked_.contains(path); }
  bool tracks_any() const { return !tracked_.empty(); }
  const Config& config() const { return config_; }

  /// The start of the paths, in a .git, of the packs that hold what the refs lead to.
  static constexpr const char* kHistoryPacks = "objects/pack/pack-";

  /// Makes `made()`, `cleaned` and `history`. The drivers in `applier` are those that the patch will meet. If all of an
  /// `earlier_history` may stay, it leaves out the objects of that, and returns true.
  bool make_git_folder(const Config& applier, const std::string& earlier_history, OldObjects old_objects);
  /// Empty if the sandbox gets no .git.
  std::string made() const { return with_history_ ? scratch_ + "/out" : ""; }

  const bool bare;
  const std::string prefix;
  /// The rules from outside the part that is sent, and those of them that the sandbox may see.
  Ignores rules;
  Ignores sent_rules;
  /// The part that is sent is itself ignored.
  bool ignored = false;
  /// It differs whenever the .git would.
  std::string state;

  // The walk fills these in, by paths from the part that is sent.
  std::unordered_map<std::string, struct stat> sent_files;
  std::set<std::string, std::less<>> excluded;

  /// For each file that `git apply` converts before it compares, the id that it comes to, or "lfs" for LFS's pointer.
  std::map<std::string, std::string> cleaned;
  /// As for `kHistoryKey`.
  std::string history;

 private:
  Fd find_git_folder(const Source& source);
  void make_stand_in(const Fd& own, const Fd& common, bool linked);
  void copy(const Fd& folder, const std::string& path, const std::string& to);
  void read_rules(const Fd& top, const Fd& common);
  std::string ask(std::vector<std::string> arguments, std::string_view input = "") const;

  bool note_conversions(const Config& applier);
  void write_index();
  std::string write_refs(const std::string& branch, const std::string& head) const;
  std::string rewrite_history(const std::string& head) const;
  bool write_objects(const std::string& tips, const std::string& head, const std::string& earlier_history,
                     OldObjects old_objects);
  std::string list_objects(const std::string& revisions, const char* more = "--objects") const;
  void write_pack(const std::string& name, const std::string& objects) const;

  std::string scratch_;
  std::string work_tree_;
  std::string stand_in_;
  bool with_history_;
  bool is_vouched_for_ = true;     ///< Otherwise its data could be any repository's, and only decides what stays.
  std::optional<bool> has_times_;  ///< Known once the conversions have been noted.
  Config config_;
  Ignores attributes_;        ///< The user's, and those of the folders above the part that is sent.
  Ignores first_attributes_;  ///< Those of info/attributes, which come before all others.
  std::vector<IndexEntry> entries_;
  std::unordered_set<std::string> tracked_;
};

}  // namespace sandpool::git
