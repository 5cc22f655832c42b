// sandpool-changes note|take [PATH...]
//
// Runs in a template's build, from the folder that also holds its notes. `note` records the state of every file. `take`
// ends what a step left running, writes what differs from the notes to stdout as a tar archive, and notes again. A file
// that has gone is a device there. Changes at or below each PATH are left out.
#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <functional>
#include <map>

#include "core/error.h"
#include "core/fd.h"
#include "core/paths.h"
#include "core/text.h"
#include "protocol/guest.h"

namespace sandpool::guest {
namespace {

using protocol::guest::kBuildFolder;

constexpr std::array<std::string_view, 5> kLeftOut{"/dev", "/proc", "/run/sandpool", "/sys", kBuildFolder};

/// By path. Any change to a file changes its stamp, which starts with 'd' for a folder.
using Notes = std::map<std::string, std::string>;

std::string stamp_of(const struct stat& status) {
  const bool folder = S_ISDIR(status.st_mode);
  return cat(folder ? "d" : "f", folder ? 0 : status.st_ino, " ", status.st_mode, " ", status.st_uid, " ",
             status.st_gid, " ", status.st_size, " ", status.st_mtime, ".", status.st_mtim.tv_nsec, " ",
             status.st_ctime, ".", status.st_ctim.tv_nsec);
}

class Writer {
 public:
  Writer() {
    require(archive_write_set_format_pax_restricted(out_.get()));
    require(archive_write_set_format_option(out_.get(), "pax", "hdrcharset", "BINARY"));
    require(archive_write_set_bytes_per_block(out_.get(), 256 * kKiB));
    require(archive_write_set_bytes_in_last_block(out_.get(), 512));
    require(archive_write_open_fd(out_.get(), STDOUT_FILENO));
  }

  void add(const std::string& path, const struct stat& status) {
    const Entry entry = entry_for(path);
    archive_entry_copy_stat(entry.get(), &status);
    if (!S_ISDIR(status.st_mode) && status.st_nlink > 1) {
      const auto [first, is_first] = linked_.try_emplace({status.st_dev, status.st_ino}, path);
      if (!is_first) {
        archive_entry_copy_hardlink(entry.get(), ("." + first->second).c_str());
        archive_entry_set_size(entry.get(), 0);
        return require(archive_write_header(out_.get(), entry.get()));
      }
    }
    if (S_ISLNK(status.st_mode)) archive_entry_copy_symlink(entry.get(), std::filesystem::read_symlink(path).c_str());
    add_attributes(path, entry);
    require(archive_write_header(out_.get(), entry.get()));
    if (!S_ISREG(status.st_mode)) return;
    const Fd file = open_file(path, O_RDONLY);
    for (ssize_t got = 0; (got = check(read(file.get(), buffer_.data(), buffer_.size()), "cannot read", path)) > 0;)
      require(archive_write_data(out_.get(), buffer_.data(), got) < 0 ? ARCHIVE_FATAL : ARCHIVE_OK);
  }

  void remove(const std::string& path) {
    const Entry entry = entry_for(path);
    archive_entry_set_mode(entry.get(), AE_IFCHR);
    require(archive_write_header(out_.get(), entry.get()));
  }

  void finish() { require(archive_write_close(out_.get())); }

 private:
  using Entry = std::shared_ptr<archive_entry>;

  static Entry entry_for(const std::string& path) {
    Entry entry(archive_entry_new(), archive_entry_free);
    archive_entry_copy_pathname(entry.get(), ("." + path).c_str());
    return entry;
  }

  void add_attributes(const std::string& path, const Entry& entry) {
    const std::string names(buffer_.data(), std::max<ssize_t>(llistxattr(path.c_str(), buffer_.data(), 64 * kKiB), 0));
    for (const std::string_view name : split(names, '\0')) {
      const ssize_t size = name.empty() ? -1 : lgetxattr(path.c_str(), name.data(), buffer_.data(), 64 * kKiB);
      if (size >= 0) archive_entry_xattr_add_entry(entry.get(), name.data(), buffer_.data(), size);
    }
  }

  void require(int status) const {
    if (status >= ARCHIVE_WARN) return;
    const char* why = archive_error_string(out_.get());
    throw Failure(Code::io_error, cat("cannot write the archive: ", why != nullptr ? why : "?"));
  }

  std::shared_ptr<archive> out_{archive_write_new(), archive_write_free};
  std::map<std::pair<dev_t, ino_t>, std::string> linked_;
  std::string buffer_ = std::string(256 * kKiB, '\0');
};

/// Folders come before what is in them. Sockets and devices count as absent.
Notes survey(const std::function<void(const std::string& path, const struct stat&, const std::string& stamp)>& visit) {
  Notes notes;
  for (std::filesystem::recursive_directory_iterator entry("/"); entry != end(entry); ++entry) {
    const std::string& path = entry->path().native();
    if (std::ranges::count(kLeftOut, path) + std::ranges::count(protocol::guest::kContainerStorage, path) > 0) {
      entry.disable_recursion_pending();
      continue;
    }
    struct stat status {};
    check(lstat(path.c_str(), &status), "cannot read", path);
    if (S_ISSOCK(status.st_mode) || S_ISCHR(status.st_mode) || S_ISBLK(status.st_mode)) continue;
    visit(path, status, notes[path] = stamp_of(status));
  }
  return notes;
}

std::string notes_file() { return cat(kBuildFolder, "/notes"); }

void save(const Notes& notes) {
  std::string bytes;
  for (const auto& [path, stamp] : notes)
    bytes.append(path.c_str(), path.size() + 1).append(stamp.c_str(), stamp.size() + 1);
  write_text(notes_file(), bytes);
}

Notes load() {
  const Fd file = open_file(notes_file(), O_RDONLY);
  std::string bytes(size_of(file), '\0');
  const auto words = split(read_at(file, 0, bytes, notes_file()), '\0');
  Notes notes;
  for (size_t i = 0; i + 1 < words.size(); i += 2) notes.emplace_hint(notes.end(), words[i], words[i + 1]);
  return notes;
}

void take(const std::vector<std::string>& left_out) {
  const auto counts = [&](const std::string& path) {
    return std::ranges::none_of(left_out, [&](const std::string& one) { return is_within(path, one); });
  };
  kill(-1, SIGKILL);
  const Notes before = load();
  Writer out;
  const Notes now = survey([&](const std::string& path, const struct stat& status, const std::string& stamp) {
    const auto old = before.find(path);
    if ((old == before.end() || old->second != stamp) && counts(path)) out.add(path, status);
  });
  for (const auto& [path, stamp] : before) {
    const std::string folder = path.substr(0, path.rfind('/'));
    const auto parent = now.find(folder);
    if (!now.contains(path) && counts(path) &&
        (folder.empty() || (parent != now.end() && parent->second.starts_with('d'))))
      out.remove(path);
  }
  out.finish();
  save(now);
}

}  // namespace
}  // namespace sandpool::guest

int main(int argc, char** argv) {
  using namespace sandpool::guest;
  // Anywhere else, `take` would end all of its user's processes.
  if (argc < 2 || !std::string_view(argv[0]).starts_with(kBuildFolder)) {
    std::fputs("sandpool-changes runs in a template's build, where sandpoold starts it. Do not run it by hand.\n",
               stderr);
    return 2;
  }
  try {
    std::string_view(argv[1]) == "take" ? take({argv + 2, argv + argc})
                                        : save(survey([](const auto&... /*nothing to write*/) {}));
    return 0;
  } catch (const std::exception& exception) {
    std::fprintf(stderr, "%s\n", exception.what());
    return 1;
  }
}
