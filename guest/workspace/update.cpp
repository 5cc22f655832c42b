// There are three versions of each file: the one that is incoming, the one that was last given, and the working one.
// The record of what was given changes last, and its listing last of all, so an update that is cut short can be
// repeated.
#include "guest/workspace/update.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <map>

#include "core/error.h"
#include "core/fd.h"
#include "core/paths.h"
#include "core/scope_exit.h"
#include "core/text.h"
#include "guest/files/files.h"
#include "guest/files/remove.h"
#include "guest/workspace/archive.h"
#include "guest/workspace/paths.h"
#include "guest/workspace/refs.h"
#include "protocol/ops/workspaces.h"

namespace sandpool::guest::workspace {
namespace {

constexpr size_t kMostNamedConflicts = 5;
// From kUpdates.
constexpr const char* kIncoming = "incoming/";
constexpr const char* kLastGiven = "given/";

struct stat status_of(const std::string& path) {
  struct stat status {};
  lstat(path.c_str(), &status);
  return status;
}

/// At any depth, with folders first. `folder` ends with a slash.
std::vector<std::string> all_in(const std::string& folder) {
  std::vector<std::string> paths;
  if (!S_ISDIR(status_of(folder).st_mode)) return paths;
  for (const std::string& name : sorted_names(folder, "", SIZE_MAX)) {
    paths.push_back(name);
    if (!S_ISDIR(status_of(folder + name).st_mode)) continue;
    for (const std::string& inner : all_in(cat(folder, name, "/"))) paths.push_back(cat(name, "/", inner));
  }
  return paths;
}

void for_each_piece(const std::string& path, const std::function<bool(uint64_t at, std::string_view)>& take) {
  static std::string buffer(256 * kKiB, '\0');
  const Fd file = open_file(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
  for (uint64_t at = 0;; at += buffer.size()) {
    const std::string_view piece = read_at(file, at, buffer, quote(path));
    if (piece.empty() || !take(at, piece) || piece.size() < buffer.size()) return;
  }
}

/// As git sees it. Two folders are the same, and so are two paths that are missing.
bool is_same(const std::string& one, const std::string& other) {
  const struct stat first = status_of(one);
  const struct stat second = status_of(other);
  if ((first.st_mode & S_IFMT) != (second.st_mode & S_IFMT)) return false;
  if (!S_ISREG(first.st_mode)) return link_target(one) == link_target(other);
  bool same = first.st_size == second.st_size && (first.st_mode & S_IXUSR) == (second.st_mode & S_IXUSR);
  if (!same) return false;
  static std::string buffer(256 * kKiB, '\0');
  const Fd file = open_file(other, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
  for_each_piece(one,
                 [&](uint64_t at, std::string_view piece) { return same = read_at(file, at, buffer, other) == piece; });
  return same;
}

void remove_path(const std::string& path) {
  if (S_ISDIR(status_of(path).st_mode)) return remove_tree(path);
  if (unlink(path.c_str()) < 0 && errno != ENOENT && errno != ENOTDIR) check(-1, "cannot remove", quote(path));
}

/// A file gets the present time, or make would not build it again. Python's caches need it to be another second, too.
void copy_path(const std::string& from, const std::string& to) {
  const mode_t mode = status_of(from).st_mode;
  const struct stat old = status_of(to);
  if (S_ISDIR(mode) && S_ISDIR(old.st_mode)) return;
  remove_path(to);
  make_folders(parent_path(to), 0755);
  if (S_ISDIR(mode)) return void(make_folders(to, mode & ACCESSPERMS));
  if (S_ISLNK(mode)) return void(check(symlink(link_target(from).c_str(), to.c_str()), "cannot make", quote(to)));
  const Fd file = open_file(to, O_WRONLY | O_CREAT | O_EXCL, mode & ACCESSPERMS);
  for_each_piece(
      from, [&](uint64_t /*at*/, std::string_view piece) { return write_all(file.get(), piece, quote(to)), true; });
  const std::array<timespec, 2> later{{{0, UTIME_OMIT}, {old.st_mtime + 1, 0}}};
  if (status_of(to).st_mtime == old.st_mtime) futimens(file.get(), later.data());
}

/// With its last slash, or empty if the path is in none.
std::string git_folder_of(const std::string& path) {
  const size_t at = cat("/", path, "/").find("/.git/");
  return at == std::string::npos ? "" : path.substr(0, at) + ".git/";
}

/// One of the three versions. No link in it is followed.
class Tree {
 public:
  explicit Tree(std::string top) : top_(std::move(top)) {}

  /// The path, or an empty one, which is missing, if something other than a folder is on the way.
  std::string operator/(const std::string& path) const { return obstacle_to(path).empty() ? top_ + path : ""; }

  /// The first part of the path that should be a folder and is something else, if any.
  std::string obstacle_to(const std::string& path) const {
    for (size_t end = path.find('/'); end != std::string::npos; end = path.find('/', end + 1)) {
      const mode_t mode = status_of(top_ + path.substr(0, end)).st_mode;
      if (!S_ISDIR(mode)) return mode == 0 ? "" : path.substr(0, end);
    }
    return "";
  }

  void put(const std::string& path, const std::string& from) const {
    if (const std::string obstacle = obstacle_to(path); !obstacle.empty()) remove_path(top_ + obstacle);
    copy_path(from, top_ + path);
  }

 private:
  std::string top_;
};

class Updater {
 public:
  explicit Updater(const Update& update) : working_(update.working + "/"), force_(update.force) {}

  void receive() {
    std::vector<std::string> all;
    unpack_into(kIncoming, [&](const std::string& path) { all.push_back(path); });
    for (std::string& path : all) {
      if (path == protocol::kWorkspaceListing || is_same(incoming_ / path, given_ / path)) continue;
      const std::string git_folder = git_folder_of(path);
      if (!git_folder.empty())
        git_folders_[git_folder].push_back(path.substr(std::min(git_folder.size(), path.size())));
      (git_folder.empty() ? files_ : git_files_).push_back(std::move(path));
    }
  }

  void require_no_conflict() const {
    if (force_) return;
    std::vector<std::string> conflicts;
    for (const std::string& path : files_) {
      if (has_own_work(path)) conflicts.push_back(quote(path));
    }
    for (const auto& [git_folder, names] : git_folders_) {
      if (would_drop_commits(versions_of(git_folder))) conflicts.push_back("the commits in " + quote(git_folder));
    }
    if (conflicts.empty()) return;
    const size_t more = conflicts.size() - std::min(conflicts.size(), kMostNamedConflicts);
    conflicts.resize(conflicts.size() - more);
    throw Failure(Code::conflict, cat("both the sandbox and your folder have changed ", join(conflicts, ", "),
                                      more > 0 ? cat(" and ", more, " more") : "",
                                      "; bring the sandbox's work home and merge it, or overwrite it with `force`"));
  }

  void apply() {
    size_t written = 0;
    size_t removed = 0;
    for (const std::string& path : files_) {
      const mode_t incoming = status_of(incoming_ / path).st_mode;
      const bool was_folder = S_ISDIR(status_of(given_ / path).st_mode);
      if (incoming != 0) {
        if (!is_same(incoming_ / path, working_ / path)) working_.put(path, incoming_ / path);
      } else {
        was_folder ? void(rmdir((working_ / path).c_str())) : remove_path(working_ / path);
      }
      written += incoming != 0 && !S_ISDIR(incoming) ? 1 : 0;
      removed += incoming == 0 && !was_folder ? 1 : 0;
    }
    for (const auto& [git_folder, names] : git_folders_) update_repository(git_folder, names);
    for (const auto* paths : {&files_, &git_files_}) {
      for (const std::string& path : *paths) record(path);
    }
    record(std::string(protocol::kWorkspaceListing));
    std::printf("%zu %zu", written, removed);
  }

 private:
  bool has_own_work(const std::string& path) const {
    const std::string own = working_ / path;
    if (is_same(own, incoming_ / path)) return false;
    if (!is_same(own, given_ / path)) return true;
    if (const std::string obstacle = working_.obstacle_to(path); !obstacle.empty())
      return !is_same(working_ / obstacle, given_ / obstacle);
    // A folder that has gone keeps what the guest has added, unless a file takes its place.
    const auto is_added = [&](const std::string& inner) {
      return status_of(given_ / cat(path, "/", inner)).st_mode == 0;
    };
    return S_ISDIR(status_of(own).st_mode) && status_of(incoming_ / path).st_mode != 0 &&
           std::ranges::any_of(all_in(own + "/"), is_added);
  }

  void record(const std::string& path) const {
    status_of(incoming_ / path).st_mode != 0 ? given_.put(path, incoming_ / path) : remove_path(given_ / path);
  }

  GitFolders versions_of(const std::string& git_folder) const {
    const auto in = [&](const Tree& tree) {
      return GitFolder(status_of(tree / (git_folder + "HEAD")).st_mode != 0 ? tree / git_folder : "");
    };
    return {in(incoming_), in(given_), in(working_)};
  }

  // No object is ever removed, as the guest's own commits may need it.
  void update_repository(const std::string& git_folder, const std::vector<std::string>& names) const {
    const GitFolders git = versions_of(git_folder);
    if (git.incoming.path.empty()) return;  // it has only the notes, or has gone
    const bool is_new = git.working.path.empty();
    const auto put = [&](const std::string& name, const std::string& from) {
      working_.put(git_folder + name, from + name);
    };
    const bool takes_head = is_new || should_replace_head(git, std::ranges::count(names, "index") > 0);
    bool has_moved = is_new;
    for (const std::string& name : is_new ? all_in(git.incoming.path) : names) {
      const bool exists = status_of(git.incoming.path + name).st_mode != 0;
      const bool is_ref = name == "HEAD" || name == "index" || name == "packed-refs" || name.starts_with("refs/");
      has_moved = has_moved || is_ref;
      if (exists && (is_new || !is_ref)) put(name, git.incoming.path);
      if (!exists && !is_ref && !name.starts_with("objects/")) remove_path(working_ / (git_folder + name));
    }
    if (!has_moved) return;
    for (const std::string& pack : all_in(given_ / (git_folder + "objects/pack/"))) {
      const std::string name = "objects/pack/" + pack;  // the guest may have collected its garbage
      if (status_of(working_ / (git_folder + name)).st_mode == 0) put(name, given_ / git_folder);
    }
    if (!is_new) update_refs(git, takes_head);
    if (!takes_head) return;
    for (const char* name : {"HEAD", "index"}) put(name, git.incoming.path);
  }

  Tree incoming_{kIncoming};
  Tree given_{kLastGiven};
  Tree working_;
  bool force_;
  // Those that differ from what was last given.
  std::vector<std::string> files_;
  std::vector<std::string> git_files_;
  std::map<std::string, std::vector<std::string>> git_folders_;
};

std::string listing_path() { return cat(last_given(), "/", protocol::kWorkspaceListing); }

/// Empty if it has no listing.
std::string present_version() {
  std::string version;
  if (access(listing_path().c_str(), F_OK) != 0) return version;
  for_each_piece(listing_path(), [&](uint64_t /*at*/, std::string_view start) {
    version = split(start.substr(0, kKiB), '\0').at(1);
    return false;
  });
  return version;
}

}  // namespace

// Without one, it lists each file as one that may have changed.
void write_listing() {
  const auto put = [](uint64_t /*at*/, std::string_view text) {
    return write_all(STDOUT_FILENO, text, "the listing"), true;
  };
  if (access(listing_path().c_str(), F_OK) == 0) return for_each_piece(listing_path(), put);
  std::string listing(protocol::kWorkspaceListingVersion);
  for (const std::string& path : all_in(cat(last_given(), "/"))) listing.append(path).append(2, '\0');
  put(0, listing);
}

void apply_update(const Update& update) {
  if (present_version() != update.since)
    throw Failure(Code::conflict, "its workspace was updated or restored meanwhile; try again");
  check(chdir(kUpdates), "cannot enter", kUpdates);
  if (access(kIncoming, F_OK) == 0) remove_tree("incoming");
  make_folders(kIncoming, 0700);
  check(chown(kIncoming, update.uid, update.gid) < 0 || setgid(update.gid) < 0 ? -1 : seteuid(update.uid),
        "cannot become the workspace's user");
  umask(0);
  const ScopeExit clean_up([] {
    try {
      if (seteuid(0) == 0) remove_tree("incoming");
    } catch (const Failure&) {
      // The next update tries again.
    }
  });
  Updater updater(update);
  updater.receive();
  updater.require_no_conflict();
  updater.apply();
}

}  // namespace sandpool::guest::workspace
