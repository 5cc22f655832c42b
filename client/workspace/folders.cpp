#include "client/workspace/folders.h"

#include <dirent.h>
#include <fcntl.h>

#include <algorithm>
#include <filesystem>
#include <memory>

#include "core/error.h"
#include "core/text.h"
#include "core/units.h"

namespace sandpool::folders {
namespace {

constexpr size_t kDeepest = 128;
/// An index of some millions of files.
constexpr uint64_t kLargestRead = 1024 * kMiB;

Fd open_inside(const Fd& folder, std::string_view path, int flags) {
  const size_t slash = path.rfind('/');
  if (slash != std::string_view::npos)
    return open_inside(open_folder(folder, path.substr(0, slash)), path.substr(slash + 1), flags);
  if (!folder) return {};
  const std::string name(path.empty() ? "." : path);
  Fd opened(openat(folder.get(), name.c_str(), flags | O_RDONLY | O_NOFOLLOW | O_CLOEXEC));
  if (const int error = errno; !opened && error != ENOENT) {
    const std::string whole = cat(path_of(folder), "/", name);
    errno = error;
    has_changed(-1, whole);
  }
  return opened;
}

}  // namespace

bool has_changed(int result, const std::string& path) {
  if (result >= 0) return false;
  if (errno != ENOENT && errno != ELOOP && errno != ENOTDIR && errno != EINVAL && errno != ENXIO)
    check(result, "cannot read the workspace's", quote(path));
  return true;
}

std::vector<Found> list(const Fd& folder, const std::string& prefix) {
  if (std::ranges::count(prefix, '/') >= std::ptrdiff_t{kDeepest})
    throw Failure(Code::too_large, cat(quote(prefix), " is more than ", kDeepest, " folders deep; move it out"));
  std::vector<Found> all;
  Fd own = open_folder(folder, ".");
  if (!own) return all;
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(fdopendir(own.release()), closedir);
  if (!listing) throw std::bad_alloc();
  std::vector<std::string> names;
  while (const dirent* entry = (errno = 0, readdir(listing.get()))) names.emplace_back(entry->d_name);
  if (has_changed(errno != 0 ? -1 : 0, prefix)) return all;
  std::ranges::sort(names);
  all.reserve(names.size());
  for (const std::string& name : names) {
    Found found{folder.get(), name, prefix + name, {}};
    if (name == "." || name == ".." ||
        has_changed(fstatat(folder.get(), name.c_str(), &found.status, AT_SYMLINK_NOFOLLOW), found.path))
      continue;
    const mode_t mode = found.status.st_mode;
    if (S_ISREG(mode) || S_ISLNK(mode) || S_ISDIR(mode)) all.push_back(std::move(found));
  }
  return all;
}

void walk(const Fd& folder, const std::string& prefix, const Visit& visit) {
  for (const Found& found : list(folder, prefix)) {
    visit(found);
    if (S_ISDIR(found.status.st_mode)) walk(open_folder(folder, found.name), found.path + "/", visit);
  }
}

Fd open_folder(const Fd& folder, std::string_view path) { return open_inside(folder, path, O_DIRECTORY); }

std::optional<std::string> read_file(const Fd& folder, std::string_view path) {
  const Fd file = open_inside(folder, path, O_NONBLOCK | O_NOCTTY);
  struct stat status {};
  if (!file || fstat(file.get(), &status) < 0 || !S_ISREG(status.st_mode)) return {};
  if (static_cast<uint64_t>(status.st_size) > kLargestRead)
    throw Failure(Code::too_large, cat(quote(path), " has more than ", format_size(kLargestRead), "; move it out"));
  std::string bytes(status.st_size, '\0');
  bytes.resize(read_at(file, 0, bytes, quote(path)).size());
  return bytes;
}

std::string read_named_file(const std::string& path) {
  std::error_code missing;
  const std::filesystem::path real = std::filesystem::canonical(path, missing);
  if (missing) return "";
  return read_file(open_file(real.parent_path(), O_PATH | O_DIRECTORY), real.filename().string()).value_or("");
}

std::string path_of(const Fd& folder) { return std::filesystem::read_symlink(cat("/proc/self/fd/", folder.get())); }

}  // namespace sandpool::folders
