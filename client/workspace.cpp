#include "client/workspace.h"

#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <climits>
#include <thread>

#include "client/workspace/selection.h"
#include "core/ids.h"
#include "core/text.h"
#include "protocol/ops/workspaces.h"

namespace sandpool {
namespace {

using folders::Found;
using folders::has_changed;

constexpr size_t kArchivePiece = 256 * kKiB;

/// Names a state of a folder. Folders' own times are left out, as files that are not sent change them too.
class Survey {
 public:
  Survey() { XXH3_128bits_reset(state_.get()); }

  void add(const Found& found) {
    using namespace std::chrono;
    const struct stat& status = found.status;
    std::string facts = cat(found.path.size(), " ", found.path, " ", status.st_mode, " ");
    if (!S_ISDIR(status.st_mode)) {
      const auto changed = seconds(status.st_ctim.tv_sec) + nanoseconds(status.st_ctim.tv_nsec);
      facts += cat(status.st_ino, " ", status.st_size, " ", status.st_mtime, " ", changed.count(), " ");
      bytes += status.st_size;
      const Millis tick(status.st_ctim.tv_nsec == 0 ? 2000 : 20);
      settled = std::max(settled, std::min(system_clock::time_point(changed), system_clock::now()) + tick);
    }
    add(facts);
  }

  void add(std::string_view facts) { XXH3_128bits_update(state_.get(), facts.data(), facts.size()); }

  std::string version() const {
    const XXH128_hash_t digest = XXH3_128bits_digest(state_.get());
    return hex({reinterpret_cast<const char*>(&digest), sizeof digest});
  }

  uint64_t bytes = 0;
  /// From then on, a write changes the version. Before, it might get the same time as the last one.
  std::chrono::system_clock::time_point settled;

 private:
  std::shared_ptr<XXH3_state_t> state_{XXH3_createState(), XXH3_freeState};
};

class TarWriter {
 public:
  TarWriter() {
    archive_write_set_format_gnutar(out_.get());
    archive_write_set_bytes_per_block(out_.get(), 0);
    archive_write_open(
        out_.get(), &bytes, nullptr,
        [](archive* /*out*/, void* all, const void* data, size_t size) -> la_ssize_t {
          static_cast<std::string*>(all)->append(static_cast<const char*>(data), size);
          return static_cast<la_ssize_t>(size);
        },
        nullptr);
  }
  TarWriter(const TarWriter&) = delete;
  TarWriter& operator=(const TarWriter&) = delete;
  ~TarWriter() { archive_write_fail(out_.get()); }  // or it would fill up an unfinished file

  /// `drain` is called whenever there may be more bytes.
  void add(const Found& found, const std::function<void()>& drain) {
    struct stat status = found.status;
    const std::shared_ptr<archive_entry> entry(archive_entry_new(), archive_entry_free);
    Fd file;
    if (S_ISLNK(status.st_mode)) {
      const ssize_t size = readlinkat(found.folder, found.name.c_str(), buffer_.data(), PATH_MAX);
      if (has_changed(static_cast<int>(size), found.path)) return;
      archive_entry_copy_symlink(entry.get(), buffer_.substr(0, size).c_str());
    } else if (S_ISREG(status.st_mode)) {
      file.reset(openat(found.folder, found.name.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
      if (has_changed(file.get(), found.path) || fstat(file.get(), &status) < 0 || !S_ISREG(status.st_mode)) return;
      archive_entry_set_size(entry.get(), status.st_size);
    }
    archive_entry_copy_pathname(entry.get(), found.path.c_str());
    archive_entry_set_mode(entry.get(), status.st_mode);
    archive_entry_set_mtime(entry.get(), std::max<time_t>(status.st_mtime, 0), 0);
    if (archive_write_header(out_.get(), entry.get()) < ARCHIVE_WARN)
      throw Failure(Code::io_error, cat("cannot pack ", quote(found.path), ": ", archive_error_string(out_.get())));
    for (off_t at = 0; file && at < status.st_size; at += kArchivePiece) {
      const std::string_view piece = read_at(file, at, buffer_, quote(found.path));
      archive_write_data(out_.get(), piece.data(), piece.size());
      drain();
    }
    drain();
  }

  void finish() { archive_write_close(out_.get()); }

  std::string bytes;

 private:
  std::string buffer_ = std::string(kArchivePiece, '\0');
  std::shared_ptr<archive> out_{archive_write_new(), archive_write_free};
};

/// Throws `interrupted`, and leaves nothing, if the folder is no longer as `expected`.
void put_folder(Client& client, const std::string& name, Selection& selection, const Survey* expected) {
  const protocol::PutWorkspace request{{name}, {}, true, expected != nullptr ? expected->bytes : 0};
  client.pour("put_workspace", protocol::to_map(request), [&](const Client::Sink& send) {
    TarWriter tar;
    Survey packed;
    const auto pack = [&](const Found& found) {
      tar.add(found, [&] {
        if (tar.bytes.size() >= kArchivePiece) send(std::exchange(tar.bytes, {}));
      });
    };
    selection.walk([&](const Found& found) {
      packed.add(found);
      pack(found);
    });
    packed.add(selection.state());
    if (expected != nullptr && packed.version() != expected->version())
      throw Failure(Code::interrupted, "the folder has changed");
    selection.walk_made(pack);
    tar.finish();
    send(tar.bytes);
  });
}

/// Whether the action fails with that code, as the daemon's answer or our own. Any other error is thrown.
bool fails_with(Code expected, const std::function<void()>& action) {
  try {
    action();
    return false;
  } catch (const Failure& failure) {
    if (failure.error().code != expected || !failure.error().errno_name.empty()) throw;
    return true;
  }
}

}  // namespace

std::string send_workspace(Client& client, const std::string& folder, const WorkspaceFiles& files,
                           const std::function<void()>& on_sending) {
  const Fd root(check(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), "cannot open the workspace's folder",
                      quote(folder)));
  Survey survey;
  Selection selection(root, files);
  selection.walk([&](const Found& found) { survey.add(found); });
  survey.add(selection.state());
  struct stat own {};
  fstat(root.get(), &own);
  const std::string family = cat(own.st_dev, "-", own.st_ino, "/");
  std::string name = family + survey.version();
  const auto is_missing = [&] {
    return fails_with(Code::not_found, [&] { client.call("find_workspace", {{"workspace", name}}); });
  };
  if (!is_missing()) return name;
  on_sending();
  selection.make_git_folders();  // now, as the daemon does not wait long for a client that sends nothing
  std::this_thread::sleep_until(survey.settled);
  // Of callers who come together, one sends it and the others wait for that. It may have done so by now.
  const auto find_or_put = [&] {
    while (is_missing() && fails_with(Code::conflict, [&] { put_folder(client, name, selection, &survey); })) continue;
  };
  // A folder that is changing may come back to the state that was surveyed, so it gets a name that nobody will ask for.
  if (fails_with(Code::interrupted, find_or_put))
    put_folder(client, name = family + hex(random_bytes(12)), selection, nullptr);
  return name;
}

}  // namespace sandpool
