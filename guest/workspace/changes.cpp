// Finds what differs between a workspace and what it was last given. The overlay's upper layer says where to look.
#include <strings.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include <algorithm>

#include "core/text.h"
#include "guest/files/files.h"
#include "guest/workspace/patch.h"
#include "guest/workspace/paths.h"
#include "guest/workspace/tools.h"
#include "protocol/ops/workspaces.h"

namespace sandpool::guest::workspace {
namespace {

using protocol::kWorkspaceFolder;

/// 0 if there is nothing.
mode_t mode_of(const std::string& path) {
  struct stat status {};
  return lstat(path.c_str(), &status) == 0 || errno == ENOENT || errno == ENOTDIR
             ? status.st_mode
             : check(-1, "cannot read", quote(path));
}

std::string text_if_file(const std::string& path) { return S_ISREG(mode_of(path)) ? read_text(path) : ""; }

class Comparison {
 public:
  explicit Comparison(bool with_ignored) : with_ignored_(with_ignored) {}

  struct Folder {
    std::string path;  ///< Empty, or it ends with a slash.
    bool was = true;
    bool is = true;
    /// It was renamed, so that what is in it can differ with no trace in the upper layer.
    bool moved = false;
    bool ignored = false;
    Ignores rules;
    /// In a repository, only the notes can say which of the old files are ignored, as a tracked one never is.
    bool in_repository = false;
    Ignores old_rules;
  };

  void compare(Folder folder) {
    const auto list = [&](const char* root, bool exists) {
      return exists ? sorted_names(cat(root, "/", folder.path), "", SIZE_MAX) : std::vector<std::string>();
    };
    const auto old_names = list(given_, folder.was);
    const auto new_names = list(kWorkspaceFolder, folder.is);
    const auto touched = list(kUpper, S_ISDIR(mode_of(cat(kUpper, "/", folder.path))));
    add_rules(folder, std::ranges::binary_search(old_names, ".git"), std::ranges::binary_search(new_names, ".git"));
    std::vector<std::string> names;
    std::ranges::set_union(old_names, new_names, std::back_inserter(names));
    for (const std::string& name : names) {
      const bool was = std::ranges::binary_search(old_names, name);
      const bool is = std::ranges::binary_search(new_names, name);
      const bool untouched = was && is && !folder.moved && !std::ranges::binary_search(touched, name);
      if (!untouched && strcasecmp(name.c_str(), ".git") != 0) compare_entry(folder, name, was, is);
    }
  }

 private:
  void add_rules(Folder& folder, bool had_git, bool has_git) const {
    const auto text = [&](const char* root, const char* name) {
      return text_if_file(cat(root, "/", folder.path, name));
    };
    if (const auto known = notes_.repositories.find(folder.path); known != notes_.repositories.end()) {
      folder.rules = known->second;
      folder.in_repository = true;
      folder.ignored = false;
    }
    if (had_git && !notes_.exist) folder.in_repository = true;
    if (has_git) folder.rules.add(text(kWorkspaceFolder, ".git/info/exclude"));
    if (notes_.rules.contains(folder.path)) folder.rules.add(notes_.rules.at(folder.path));
    if (folder.is) folder.rules.add(text(kWorkspaceFolder, ".gitignore"));
    if (folder.was && !folder.in_repository) folder.old_rules.add(text(given_, ".gitignore"));
  }

  void compare_entry(const Folder& parent, const std::string& name, bool was, bool is) {
    const std::string path = parent.path + name;
    Version before{cat(given_, "/", path)};
    Version after{cat(kWorkspaceFolder, "/", path)};
    if (was) before.mode = mode_of(before.file);
    if (is) after.mode = mode_of(after.file);
    const bool ignored = !with_ignored_ && (parent.ignored || parent.rules.covers(name, S_ISDIR(after.mode)));
    const bool was_ignored =
        parent.in_repository ? notes_.ignored.contains(path) : parent.old_rules.covers(name, S_ISDIR(before.mode));
    if (was ? was_ignored && !with_ignored_ : ignored) return;
    Folder folder{path + "/", S_ISDIR(before.mode), S_ISDIR(after.mode),
                  parent.moved || lgetxattr(cat(kUpper, "/", path).c_str(), "trusted.overlay.redirect", nullptr, 0) > 0,
                  ignored};
    for (Version* version : {&before, &after}) {
      if (!S_ISREG(version->mode) && !S_ISLNK(version->mode)) version->mode = 0;
    }
    if ((before.mode & S_IFMT) == (after.mode & S_IFMT) && before.mode != 0)
      return write_patch(notes_, path, before, after);
    // What is in the way goes first.
    if (before.mode != 0) write_patch(notes_, path, before, {});
    if (folder.was || folder.is) {
      folder.rules = parent.rules.inside(name);
      folder.in_repository = parent.in_repository;
      folder.old_rules = parent.old_rules.inside(name);
      compare(std::move(folder));
    }
    if (after.mode != 0) write_patch(notes_, path, {}, after);
  }

  bool with_ignored_;
  const char* given_ = last_given();
  Notes notes_ = read_notes();
};

}  // namespace

void write_changes(bool ignored) {
  Comparison(ignored).compare({});
  check(std::fflush(stdout), "cannot write the patch");
}

}  // namespace sandpool::guest::workspace
