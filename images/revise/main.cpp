// sandpool-revise image|archive LIMIT
//
// Makes a new version of a packed workspace. Descriptor 3 is the old version, and 4 a tar archive of the changes, in
// which a device stands for a file that has gone. The daemon runs it in a jail. images/revision.h says what it leaves.
#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <cstring>
#include <memory>

#include "core/error.h"
#include "core/text.h"
#include "images/revise/erofs.h"
#include "protocol/guest.h"

namespace sandpool::images {
namespace {

constexpr int kOldVersion = 3;
constexpr int kChanges = 4;
constexpr size_t kDeepestPath = 128;
constexpr size_t kLongestPath = 3072;

class TarReader {
 public:
  explicit TarReader(int fd) {
    check(lseek(fd, 0, SEEK_SET), "cannot read an archive");
    archive_read_support_format_tar(in_.get());
    archive_read_set_format_option(in_.get(), "tar", "mac-ext", nullptr);
    require_whole(archive_read_open_fd(in_.get(), fd, buffer_.size()));
  }

  /// Null at the end.
  archive_entry* next() {
    archive_entry* entry = nullptr;
    const int status = archive_read_next_header(in_.get(), &entry);
    if (status == ARCHIVE_EOF) return nullptr;
    require_whole(status);
    if (archive_entry_hardlink(entry) != nullptr) throw Failure(Code::unsupported, "an archive has a hard link");
    return entry;
  }

  /// Of that entry's contents. Empty at their end.
  std::string_view read() {
    const la_ssize_t got = archive_read_data(in_.get(), buffer_.data(), buffer_.size());
    require_whole(got < 0 ? ARCHIVE_FATAL : ARCHIVE_OK);
    return {buffer_.data(), static_cast<size_t>(got)};
  }

 private:
  static void require_whole(int status) {
    if (status != ARCHIVE_OK && status != ARCHIVE_WARN) throw Failure(Code::bad_request, "an archive is damaged");
  }

  std::string buffer_ = std::string(256 * kKiB, '\0');
  std::shared_ptr<archive> in_{archive_read_new(), archive_read_free};
};

/// Empty for the top folder itself.
std::vector<std::string> names_in(archive_entry* entry) {
  const char* given = archive_entry_pathname(entry);
  const std::string_view path = given != nullptr ? given : "";
  std::vector<std::string> names;
  for (const std::string_view name : split(path, '/')) {
    if (name == ".." || name.size() > NAME_MAX || names.size() > kDeepestPath || path.size() > kLongestPath)
      throw Failure(Code::bad_request, cat("a workspace cannot have the path ", quote(path)));
    if (!name.empty() && name != ".") names.emplace_back(name);
  }
  return names;
}

bool is_kept(mode_t mode) { return S_ISREG(mode) || S_ISDIR(mode) || S_ISLNK(mode); }

Fd create(const char* name) { return open_file(name, O_RDWR | O_CREAT | O_EXCL, 0644); }

void revise_image(uint64_t limit) {
  Blocks blocks(Fd(kOldVersion), create(kChangedBlocksFile), limit);
  Erofs image(blocks);
  TarReader changes(kChanges);
  while (archive_entry* entry = changes.next()) {
    const std::vector<std::string> path = names_in(entry);
    const mode_t mode = archive_entry_mode(entry);
    if (path.empty()) continue;
    Erofs::File file{(mode & S_IFMT) | protocol::guest::mode_in_workspace(mode), archive_entry_mtime(entry)};
    if (const char* target = S_ISLNK(mode) ? archive_entry_symlink(entry) : nullptr) {
      file.size = std::strlen(target);
      file.read = [target] { return target; };
    } else if (S_ISREG(mode)) {
      file.size = archive_entry_size(entry);
      file.read = [&changes] { return changes.read(); };
    }
    is_kept(mode) ? image.put(path, file) : image.remove(path);
  }
  image.finish();
  write_all(create(kBlockStatesFile).get(), blocks.states(), kBlockStatesFile);
}

// A folder that is in both keeps its old place, ahead of what is in it.
void revise_archive(uint64_t limit) {
  std::map<std::string, mode_t> changed;
  for (TarReader changes(kChanges); archive_entry* entry = changes.next();)
    changed[join(names_in(entry), "/")] = archive_entry_mode(entry);

  const Fd file = create(kRevisedArchiveFile);
  const std::shared_ptr<archive> out(archive_write_new(), archive_write_free);
  const auto require_written = [](la_ssize_t status) {
    if (status < ARCHIVE_WARN) throw Failure(Code::io_error, "the archive cannot be written");
  };
  archive_write_set_format_gnutar(out.get());
  archive_write_set_bytes_per_block(out.get(), 256 * kKiB);
  archive_write_set_bytes_in_last_block(out.get(), 512);
  require_written(archive_write_open_fd(out.get(), file.get()));
  const auto copy = [&](TarReader& from, archive_entry* entry) {
    require_written(archive_write_header(out.get(), entry));
    for (std::string_view piece; !(piece = from.read()).empty();) {
      require_written(archive_write_data(out.get(), piece.data(), piece.size()));
      if (static_cast<uint64_t>(archive_filter_bytes(out.get(), 0)) > limit)
        throw Failure(Code::too_large, "the archive is full");
    }
  };

  for (TarReader old(kOldVersion); archive_entry* entry = old.next();) {
    std::string path;
    bool stays = true;
    for (const std::string& name : names_in(entry)) {
      const auto change = changed.find(path.append(path.empty() ? "" : "/").append(name));
      stays = stays && (change == changed.end() || S_ISDIR(change->second));
    }
    const auto change = changed.find(path);
    if (change != changed.end() && archive_entry_filetype(entry) != AE_IFDIR) continue;
    if (change != changed.end()) archive_entry_set_mode(entry, change->second);
    if (stays) copy(old, entry);
  }
  for (TarReader changes(kChanges); archive_entry* entry = changes.next();) {
    if (is_kept(archive_entry_mode(entry))) copy(changes, entry);
  }
  require_written(archive_write_close(out.get()));
}

}  // namespace
}  // namespace sandpool::images

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fputs("sandpool-revise is a part of sandpoold. Do not run it by hand.\n", stderr);
    return 2;
  }
  try {
    const uint64_t limit = std::stoull(argv[2]);
    std::string_view(argv[1]) == "image" ? sandpool::images::revise_image(limit)
                                         : sandpool::images::revise_archive(limit);
    return 0;
  } catch (const std::exception& exception) {
    std::fprintf(stderr, "%s\n", exception.what());
    return 1;
  }
}
