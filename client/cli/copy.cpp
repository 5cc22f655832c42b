// `sandpool cp`: files and folders in either direction. What a guest lists is never trusted with a host path.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "core/ids.h"
#include "core/text.h"

namespace sandpool::cli {
namespace {

using protocol::FileInfo;

constexpr int kDeepest = 256;

bool is_plain_name(std::string_view name) {
  return !name.empty() && name != "." && name != ".." && name.find('/') == std::string_view::npos;
}

/// Splits SANDBOX:PATH. Only a whole id is sure to mean a sandbox, as a path on the host can have a colon too.
std::optional<std::pair<std::string, std::string>> guest_path(const std::string& text, const std::string& other_side) {
  const size_t colon = text.find(':');
  const std::string start = text.substr(0, colon);
  const bool may_be_one = (is_sandbox_name(start) || is_start_of_id(start)) && access(text.c_str(), F_OK) != 0 &&
                          !is_sandbox_id(other_side.substr(0, other_side.find(':')));
  if (colon == std::string::npos || (!is_sandbox_id(start) && !may_be_one)) return {};
  return std::pair(text.substr(0, colon), colon + 1 == text.size() ? "." : text.substr(colon + 1));
}

class Copier {
 public:
  Copier(const Options& options, std::string sandbox)
      : client_(connect(options)), sandbox_(std::move(sandbox)), user_(options.user) {}

  void copy_in(const std::string& source, std::string target) {
    if (source == "-") return count(client_.upload(sandbox_, {at(target)}, STDIN_FILENO));
    struct stat status {};
    check(stat(source.c_str(), &status), "cannot copy", quote(source));
    const bool into_folder = target.ends_with('/') || is_guest_folder(target);
    if (into_folder && is_plain_name(base_name(source))) target = resolve_path(target, base_name(source));
    if (S_ISDIR(status.st_mode)) return put(source, status, target, 0);
    put_file(source, status, target);  // a pipe too, when it is named outright
  }

  void copy_out(const std::string& source, const std::string& target) {
    if (target == "-") return count(client_.download(sandbox_, {at(source)}, STDOUT_FILENO));
    const auto info = protocol::from_result<FileInfo>(client_.call("stat", in_sandbox(sandbox_, at(source))));
    if (info.type != "dir" && info.type != "file")
      throw Failure(Code::bad_request, cat(quote(source), " is neither a file nor a folder"));
    if (target.ends_with('/')) make_folders(target, 0777);
    struct stat status {};
    const bool exists = stat(target.c_str(), &status) == 0;
    if (exists && S_ISDIR(status.st_mode)) {
      const Fd folder = open_file(target, O_RDONLY | O_DIRECTORY);
      return is_plain_name(base_name(source)) ? get(source, info, folder, base_name(source), 0)
                                              : get_entries(source, folder, 0);
    }
    if (exists && !S_ISREG(status.st_mode) && info.type == "file") {  // such as /dev/null, which must not be replaced
      return count(client_.download(sandbox_, {at(source)}, open_file(target, O_WRONLY).get()));
    }
    get(source, info, open_file(parent_path(target), O_RDONLY | O_DIRECTORY), base_name(target), 0);
  }

  protocol::Map summary() const { return {{"files", files_}, {"bytes", bytes_}, {"skipped", skipped_}}; }

 private:
  protocol::PathOp at(const std::string& path) const { return {{user_}, path}; }

  void count(uint64_t bytes) {
    ++files_;
    bytes_ += bytes;
  }

  void skip(const std::string& path) {
    warn(cat("skipping ", quote(path), ", which is not a file, folder or link"));
    ++skipped_;
  }

  static void check_depth(int depth, const std::string& path) {
    if (depth > kDeepest)
      throw Failure(Code::too_large, cat(quote(path), " is more than ", kDeepest, " folders deep; pack it with tar"));
  }

  bool is_guest_folder(const std::string& path) {
    try {
      return client_.call("stat", in_sandbox(sandbox_, at(path)))["type"].text() == "dir";
    } catch (const Failure& failure) {
      if (failure.error().errno_name == "ENOENT") return false;
      throw;
    }
  }

  void put_file(const std::string& source, const struct stat& status, const std::string& target) {
    count(client_.upload(sandbox_, {at(target), status.st_mode & ACCESSPERMS}, open_file(source, O_RDONLY).get()));
  }

  void put(const std::string& source, const struct stat& status, const std::string& target, int depth) {
    check_depth(depth, source);
    if (S_ISREG(status.st_mode)) return put_file(source, status, target);
    if (S_ISLNK(status.st_mode)) {
      client_.call("symlink",
                   in_sandbox(sandbox_, protocol::Symlink{at(target), std::filesystem::read_symlink(source)}));
      return count(0);
    }
    if (!S_ISDIR(status.st_mode)) return skip(source);
    client_.call("mkdir", in_sandbox(sandbox_, protocol::Create{at(target), (status.st_mode & ACCESSPERMS) | S_IRWXU}));
    for (const auto& entry : std::filesystem::directory_iterator(source)) {
      struct stat inner {};
      check(lstat(entry.path().c_str(), &inner), "cannot copy", quote(entry.path().string()));
      put(entry.path(), inner, resolve_path(target, entry.path().filename().string()), depth + 1);
    }
  }

  // Everything is made relative to an open folder, one name at a time and without following links.
  void get(const std::string& source, const FileInfo& info, const Fd& folder, const std::string& name, int depth) {
    check_depth(depth, source);
    const auto mode = static_cast<mode_t>(info.mode & ACCESSPERMS);
    if (info.type == "dir") {
      if (mkdirat(folder.get(), name.c_str(), mode | S_IRWXU) < 0 && errno != EEXIST)
        check(-1, "cannot make the folder", quote(name));
      const int inner = openat(folder.get(), name.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
      return get_entries(
          source,
          Fd(check(inner, cat("cannot copy the folder ", quote(source), " onto the file or link"), quote(name))),
          depth);
    }
    if (info.type != "file" && info.type != "symlink") return skip(source);
    const std::string temporary = ".sandpool-" + hex(random_bytes(8));
    try {
      if (info.type == "symlink") {
        check(symlinkat(info.target.value_or("").c_str(), folder.get(), temporary.c_str()), "cannot make the link",
              quote(name));
        count(0);
      } else {
        const int file = openat(folder.get(), temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
        count(client_.download(sandbox_, {at(source)}, Fd(check(file, "cannot write", quote(name))).get()));
      }
      check(renameat(folder.get(), temporary.c_str(), folder.get(), name.c_str()), "cannot write", quote(name));
    } catch (const Failure&) {
      unlinkat(folder.get(), temporary.c_str(), 0);
      throw;
    }
  }

  void get_entries(const std::string& source, const Fd& folder, int depth) {
    protocol::ListDir page{at(source)};
    for (bool more = true; more;) {
      const auto listing =
          protocol::from_result<protocol::Listing>(client_.call("list_dir", in_sandbox(sandbox_, page)));
      for (const FileInfo& entry : listing.entries) {
        if (!is_plain_name(entry.name) || entry.name <= page.start_after) {
          throw Failure(Code::internal,
                        cat("the sandbox listed the impossible name ", quote(entry.name), "; do not trust it"));
        }
        get(resolve_path(source, entry.name), entry, folder, entry.name, depth + 1);
        page.start_after = entry.name;
      }
      more = listing.more && !listing.entries.empty();
    }
  }

  Client client_;
  std::string sandbox_;
  std::optional<std::string> user_;
  uint64_t files_ = 0;
  uint64_t bytes_ = 0;
  uint64_t skipped_ = 0;
};

}  // namespace

int copy(const Options& options) {
  const auto from = guest_path(options.source, options.destination);
  const auto to = guest_path(options.destination, options.source);
  if (from.has_value() == to.has_value()) {
    throw Failure(Code::bad_request,
                  "exactly one side must be in a sandbox; write it as SANDBOX:PATH, and put ./ before a path on the "
                  "host that has a colon");
  }
  Copier copier(options, (from ? from : to)->first);
  std::optional<StatusLine> status;
  if (options.source != "-" && options.destination != "-") status.emplace("copying");
  from ? copier.copy_out(from->second, options.destination) : copier.copy_in(options.source, to->second);
  if (options.json && options.destination != "-") print_json(copier.summary());
  return 0;
}

}  // namespace sandpool::cli
