#include "client/workspace/shipment.h"

#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <climits>
#include <thread>

#include "core/text.h"
#include "protocol/ops/workspaces.h"

namespace sandpool {
namespace {

using folders::Found;
using folders::has_changed;

constexpr size_t kArchivePiece = 256 * kKiB;

class TarWriter {
 public:
  explicit TarWriter(const Client::Sink& sink) : sink_(sink) {
    archive_write_set_format_gnutar(out_.get());
    archive_write_set_bytes_per_block(out_.get(), 0);
    archive_write_open(
        out_.get(), &bytes_, nullptr,
        [](archive* /*out*/, void* all, const void* data, size_t size) -> la_ssize_t {
          static_cast<std::string*>(all)->append(static_cast<const char*>(data), size);
          return static_cast<la_ssize_t>(size);
        },
        nullptr);
  }
  TarWriter(const TarWriter&) = delete;
  TarWriter& operator=(const TarWriter&) = delete;
  ~TarWriter() { archive_write_fail(out_.get()); }  // or it would fill up an unfinished file

  void add(const Found& found) {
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
      drain(kArchivePiece);
    }
    drain(kArchivePiece);
  }

  /// A device stands for a path that has gone.
  void add_gone(const std::string& path) { add({-1, "", path, {.st_mode = S_IFCHR}}); }

  void finish() {
    archive_write_close(out_.get());
    drain(0);
  }

 private:
  void drain(size_t least) {
    if (bytes_.size() >= least) sink_(std::exchange(bytes_, {}));
  }

  const Client::Sink& sink_;
  std::string bytes_;
  std::string buffer_ = std::string(kArchivePiece, '\0');
  std::shared_ptr<archive> out_{archive_write_new(), archive_write_free};
};

/// Empty at the top.
std::string_view parent_of(std::string_view path) {
  return path.substr(0, std::max<size_t>(path.rfind('/') + 1, 1) - 1);
}

Found found_at(const std::string& file, std::string path) {
  Found found{AT_FDCWD, file, std::move(path), {}};
  check(lstat(file.c_str(), &found.status), "cannot read", quote(file));
  return found;
}

}  // namespace

Survey::Survey(const Fd& root, const WorkspaceFiles& files) : root(root), selection(root, files) {
  using namespace std::chrono;
  struct stat own {};
  fstat(root.get(), &own);
  folder_id = cat(own.st_dev, "-", own.st_ino);
  if (files.ignored) choices.insert(cat(kChoiceKey, "ignored"));
  for (const std::string& pattern : files.include) choices.insert(cat(kChoiceKey, "include ", pattern));
  for (const std::string& pattern : files.exclude) choices.insert(cat(kChoiceKey, "exclude ", pattern));
  std::string facts = join(choices, "\n");
  std::set<std::string, std::less<>> folders{""};
  selection.walk([&](const Found& found) {
    // An ignored folder is not sent itself, even if a file in it is.
    for (size_t end = found.path.find('/'); !folders.contains(parent_of(found.path));
         end = found.path.find('/', end + 1)) {
      if (folders.emplace(found.path, 0, end).second)
        entries.push_back({found.path.substr(0, end), {.st_mode = S_IFDIR | 0755}});
    }
    if (S_ISDIR(found.status.st_mode)) folders.insert(found.path);
    const struct stat& status = entries.emplace_back(found.path, found.status).second;
    append_entry(facts, found.path, stamp_of(status));
    if (S_ISDIR(status.st_mode)) return;
    bytes += status.st_size;
    const system_clock::time_point changed(seconds(status.st_ctim.tv_sec) + nanoseconds(status.st_ctim.tv_nsec));
    settled =
        std::max(settled, std::min(changed, system_clock::now()) + Millis(status.st_ctim.tv_nsec == 0 ? 2000 : 20));
  });
  facts += selection.state();
  const XXH128_hash_t digest = XXH3_128bits(facts.data(), facts.size());
  version = hex({reinterpret_cast<const char*>(&digest), sizeof digest});
}

Shipment::Shipment(Survey& survey, Listing earlier, OldObjects old_objects)
    : survey_(survey), earlier_(std::move(earlier)) {
  others_[".git"];
  others_[kFolderKey] = survey.folder_id;
  for (const std::string& choice : survey.choices) others_[choice];
  others_[kRevisionsKey] =
      cat(earlier_.empty() ? 0 : std::strtoul(value_in(earlier_, kRevisionsKey).c_str(), nullptr, 10) + 1);
  for (const Selection::GitFolder& git : survey.selection.make_git_folders(earlier_, old_objects)) {
    add_made(git.made, git.path);
    others_[kHistoryKey + git.repository] = git.history;
    if (git.repository.empty()) others_[kPrefixKey] = git.prefix;
    if (git.path != git.repository) others_[git.path.substr(0, git.path.size() - 1)];
    const std::string packs = git.path + git::Repository::kHistoryPacks;
    for (auto entry = earlier_.begin(); git.needs_earlier_packs && entry != earlier_.end(); ++entry) {
      if (entry->first.starts_with(packs)) others_[entry->first];
    }
  }
  add_made(survey.selection.make_notes(), ".git/");
}

void Shipment::add_made(const std::string& folder, const std::string& prefix) {
  folders::walk(open_file(folder, O_RDONLY | O_DIRECTORY), "", [&](const Found& found) {
    others_[made_.emplace_back(cat(folder, "/", found.path), prefix + found.path).second];
  });
}

std::string Shipment::listing() const {
  std::string encoded(protocol::kWorkspaceListingVersion);
  append_entry(encoded, kVersionKey, survey_.version);
  for (const auto& [key, value] : others_) append_entry(encoded, key, value);
  for (const auto& [path, status] : survey_.entries)
    append_entry(encoded, path, unsettled_.contains(path) ? "" : stamp_of(status));
  return encoded;
}

void Shipment::send(const Client::Sink& sink, bool exact) {
  std::this_thread::sleep_until(survey_.settled);
  TarWriter tar(sink);
  std::vector<const std::pair<std::string, struct stat>*> changed;
  Listing gone = earlier_;
  for (const auto& entry : survey_.entries) {
    const auto before = gone.extract(entry.first);
    if (!before || before.mapped() != stamp_of(entry.second)) changed.push_back(&entry);
  }
  std::set<std::string, std::greater<>> deepest_first;
  for (const auto& [key, stamp] : gone) {
    if (!key.starts_with('/') && !others_.contains(key) && key != protocol::kWorkspaceListing)
      deepest_first.insert(key);
  }
  for (const std::string& path : deepest_first) tar.add_gone(path);

  std::optional<std::string> open_path;
  Fd folder;
  for (const auto* entry : changed) {
    const auto& [path, surveyed] = *entry;
    if (open_path != parent_of(path)) folder = folders::open_folder(survey_.root, open_path.emplace(parent_of(path)));
    Found found{folder.get(), path.substr(path.rfind('/') + 1), path, surveyed};
    const bool is_there =
        S_ISDIR(surveyed.st_mode) ||
        (folder && !has_changed(fstatat(folder.get(), found.name.c_str(), &found.status, AT_SYMLINK_NOFOLLOW), path));
    if (is_there && (found.status.st_mode & S_IFMT) == (surveyed.st_mode & S_IFMT)) tar.add(found);
    if (is_there && stamp_of(found.status) == stamp_of(surveyed)) continue;
    if (exact) throw Failure(Code::interrupted, "the folder has changed");
    unsettled_.insert(path);
  }
  for (const auto& [file, path] : made_) tar.add(found_at(file, path));
  const std::string listing_file = survey_.selection.scratch() + "/listing";
  write_text(listing_file, listing());
  tar.add(found_at(listing_file, std::string(protocol::kWorkspaceListing)));
  tar.finish();
}

}  // namespace sandpool
