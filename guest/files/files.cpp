// `stat`, `list_dir`, `mkdir`, `move`, `remove` and `symlink`.
#include "guest/files/files.h"

#include <dirent.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdio>
#include <set>

#include "core/lifetime.h"
#include "core/paths.h"
#include "core/text.h"
#include "guest/files/attributes.h"
#include "guest/files/remove.h"
#include "guest/ops.h"
#include "guest/users.h"

namespace sandpool::guest {
namespace {

constexpr size_t kPageEntries = 2048;
constexpr size_t kPageBytes = 1 * kMiB;

int64_t in_millis(const timespec& time) { return time.tv_sec * 1000 + time.tv_nsec / 1'000'000; }

protocol::FileInfo describe(const std::string& path, const struct stat& status) {
  const mode_t kind = status.st_mode & S_IFMT;
  return {.name = base_name(path),
          .type = kind == S_IFREG   ? "file"
                  : kind == S_IFDIR ? "dir"
                  : kind == S_IFLNK ? "symlink"
                                    : "other",
          .size = static_cast<uint64_t>(status.st_size),
          .mode = status.st_mode & ALLPERMS,
          .uid = status.st_uid,
          .gid = status.st_gid,
          .mtime_ms = in_millis(status.st_mtim),
          .target = kind == S_IFLNK ? std::optional(link_target(path)) : std::nullopt,
          .atime_ms = in_millis(status.st_atim),
          .ctime_ms = in_millis(status.st_ctim),
          .attributes = kind == S_IFREG || kind == S_IFDIR ? attributes_of(path) : std::nullopt};
}

protocol::FileInfo stat_path(const protocol::Stat& request) {
  const ActingAs actor(request);
  const std::string path = actor.resolve(request.path);
  struct stat status {};
  check((request.follow ? stat : lstat)(path.c_str(), &status), "cannot stat", quote(path));
  return describe(path, status);
}

protocol::Map list_dir(const protocol::ListDir& request) {
  const ActingAs actor(request);
  const std::string folder = actor.resolve(request.path);
  protocol::Listing listing;
  size_t bytes = 0;
  const auto names = sorted_names(folder, request.start_after, kPageEntries + 1);
  for (size_t i = 0; i < names.size(); ++i) {
    listing.more = i == kPageEntries || bytes > kPageBytes;
    if (listing.more) break;
    const std::string path = resolve_path(folder, names[i]);
    struct stat status {};
    const int result = lstat(path.c_str(), &status);
    if (result < 0 && errno == ENOENT) continue;  // removed meanwhile
    check(result, "cannot stat", quote(path));
    const protocol::FileInfo& entry = listing.entries.emplace_back(describe(path, status));
    bytes += entry.target.value_or("").size() + (entry.attributes ? 4 * protocol::kLargestAttributes : 0);
  }
  return protocol::to_map(std::move(listing));
}

protocol::Empty make_dir(const protocol::Create& request) {
  const auto mode = checked_mode(request.mode);
  const ActingAs actor(request);
  const std::string path = actor.resolve(request.path);
  if (!request.parents) check(mkdir(path.c_str(), 0755), "cannot make the folder", quote(path));
  const bool made = !request.parents || make_folders(path, 0755);
  if (made && mode) check(chmod(path.c_str(), *mode), "cannot set the mode of", quote(path));
  return {};
}

protocol::Empty move_path(const protocol::Move& request) {
  const ActingAs actor(request);
  const std::string from = actor.resolve(request.path);
  const std::string to = actor.resolve(request.to);
  const int result = rename(from.c_str(), to.c_str());
  if (result < 0 && errno == EXDEV) {
    throw Failure(
        {Code::unsupported, cat(quote(from), " and ", quote(to), " are on different file systems; run `mv`"), "EXDEV"});
  }
  check(result, "cannot move", cat(quote(from), " to ", quote(to)));
  return {};
}

protocol::Map remove_path(const protocol::Remove& request) {
  const ActingAs actor(request);
  std::string path = actor.resolve(request.path);
  while (path.size() > 1 && path.ends_with('/')) path.pop_back();  // or a link to a folder would be followed
  if (const std::string name = base_name(path); name.empty() || name == "." || name == "..") {
    throw Failure(Code::bad_request, cat("refusing to remove ", quote(path), "; name the folder itself, and not /"));
  }
  const int result = std::remove(path.c_str());
  if (result < 0 && errno == ENOTEMPTY) {
    if (!request.recursive)
      throw Failure({Code::conflict, cat("the folder ", quote(path), " is not empty; set `recursive`"), "ENOTEMPTY"});
    remove_tree(path);
    return {};
  }
  check(result, "cannot remove", quote(path));
  return {};
}

protocol::Empty make_link(const protocol::Symlink& request) {
  const ActingAs actor(request);
  const std::string path = actor.resolve(request.path);
  if (link_target(path) == request.target && !request.target.empty()) return {};
  check(symlink(request.target.c_str(), path.c_str()), "cannot make the link", quote(path));
  return {};
}

/// An op whose time grows with the size of a folder runs on another thread, so that streams keep flowing.
template <class Request, protocol::Map (*Work)(const Request&)>
class SlowCall final : public Call {
 public:
  SlowCall(Id id, const Request& request) : Call(id) {
    auto outcome = std::make_shared<Result<protocol::Map>>(protocol::Map{});
    in_background(
        [outcome, request] {
          try {
            *outcome = Work(request);
          } catch (const std::exception& exception) {
            *outcome = to_error(exception);
          }
        },
        lifetime_.guard(
            [this, outcome] { outcome->ok() ? finish(std::move(outcome->value())) : fail(outcome->error()); }));
  }

 private:
  void on_cancel() override {}  // it cannot be stopped, so its real outcome is the honest reply

  Lifetime lifetime_;
};

}  // namespace

std::vector<std::string> sorted_names(const std::string& folder, const std::string& start_after, size_t limit) {
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder.c_str()), closedir);
  if (!listing) check(-1, "cannot list", quote(folder));
  std::set<std::string, std::less<>> names;
  while (const dirent* entry = readdir(listing.get())) {
    const std::string_view name = entry->d_name;
    if (name == "." || name == ".." || name <= start_after) continue;
    if (names.size() == limit && name >= *names.rbegin()) continue;
    names.emplace(name);
    if (names.size() > limit) names.erase(std::prev(names.end()));
  }
  return {names.begin(), names.end()};
}

std::optional<mode_t> checked_mode(std::optional<uint64_t> mode) {
  if (mode > uint64_t{ALLPERMS}) {
    throw Failure(Code::bad_request, cat("mode ", *mode, " has more than permission bits; the most is 4095 (0o7777)"));
  }
  return mode;
}

std::string link_target(const std::string& path) {
  std::array<char, PATH_MAX> target{};
  return {target.data(),
          static_cast<size_t>(std::max<ssize_t>(readlink(path.c_str(), target.data(), target.size()), 0))};
}

void add_file_ops(Calls& calls) {
  calls.answer<protocol::Stat>("stat", stat_path);
  calls.answer<protocol::Create>("mkdir", make_dir);
  calls.answer<protocol::Move>("move", move_path);
  calls.answer<protocol::Symlink>("symlink", make_link);
  calls.open<protocol::ListDir, SlowCall<protocol::ListDir, list_dir>>("list_dir");
  calls.open<protocol::Remove, SlowCall<protocol::Remove, remove_path>>("remove");
}

}  // namespace sandpool::guest
