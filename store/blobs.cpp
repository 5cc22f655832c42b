#include "store/blobs.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"
#include "store/pack.h"
#include "store/parts.h"

namespace sandpool::store {
namespace {

constexpr size_t kMostOpenPacks = 512;

std::string_view prefix_of(Blobs::Source source) { return source == Blobs::Source::base ? "base-" : "own-"; }

}  // namespace

void read_whole(const std::string& path, const std::function<void(std::string_view)>& take) {
  const Fd file = open_file(path, O_RDONLY);
  std::string buffer(256 * kKiB, '\0');
  for (uint64_t at = 0;; at += buffer.size()) {
    const std::string_view piece = read_at(file, at, buffer, path);
    if (piece.empty()) return;
    take(piece);
  }
}

std::string digest_of_file(const std::string& path) {
  Hasher hasher;
  read_whole(path, [&](std::string_view piece) { hasher.add(piece); });
  return hex(hasher.result().bytes());
}

Blobs::Blobs(std::string folder) : folder_(std::move(folder)) {
  make_folders(folder_, 0700);
  for (const auto& entry : std::filesystem::directory_iterator(folder_)) measure(entry.path().filename());
}

std::string Blobs::new_name(Source source, std::string_view ending, const std::string& digest) {
  return cat(prefix_of(source), digest, "-", hex(random_bytes(8)), ending);
}

Blobs::Source Blobs::source_of(std::string_view name) {
  return name.starts_with(prefix_of(Source::base)) ? Source::base : Source::checkpoint;
}

std::string Blobs::digest_in(const std::string& name) {
  const auto pieces = split(name, '-');
  return std::string(pieces.size() > 1 ? pieces[1] : "");
}

std::vector<std::string> Blobs::names() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> all;
  for (const auto& entry : sizes_) all.push_back(entry.first);
  return all;
}

std::vector<std::string> Blobs::names_for(Source source, const std::string& digest) const {
  const std::string start = cat(prefix_of(source), digest, "-");
  std::vector<std::string> found;
  const std::lock_guard lock(mutex_);
  for (auto one = sizes_.lower_bound(start); one != sizes_.end() && one->first.starts_with(start); ++one)
    found.push_back(one->first);
  return found;
}

uint64_t Blobs::measure(const std::string& name) {
  const std::lock_guard lock(mutex_);  // or it might count a blob that another thread has just removed
  struct stat status {};
  const bool there = stat(path(name).c_str(), &status) == 0;
  const uint64_t size = there ? status.st_blocks * S_BLKSIZE : 0;
  (source_of(name) == Source::base ? base_bytes_ : checkpoint_bytes_) += size - std::exchange(sizes_[name], size);
  if (!there) sizes_.erase(name);
  return size;
}

uint64_t Blobs::size(const std::string& name) const {
  const std::lock_guard lock(mutex_);
  const auto found = sizes_.find(name);
  return found != sizes_.end() ? found->second : 0;
}

void Blobs::remove(const std::string& name) {
  unlink(path(name).c_str());
  measure(name);
  const std::lock_guard lock(mutex_);
  checked_.erase(name);
  damaged_.erase(name);
}

void Blobs::read(const Manifest& manifest, const Part& part,
                 const std::function<void(uint64_t, std::string_view)>& take) {
  std::map<uint32_t, Pack> open;
  for (const Run& run : part.runs) {
    const Blob& blob = manifest.packs.at(run.pack);
    for (uint64_t done = 0; done < run.count;) {
      std::string_view pages;
      try {
        if (open.size() == kMostOpenPacks && !open.contains(run.pack)) open.erase(open.begin());
        Pack& pack = open.contains(run.pack)
                         ? open.at(run.pack)
                         : open.try_emplace(run.pack, path(blob.name), digest_in(blob.name)).first->second;
        pages = pack.pages_from(run.slot + done).substr(0, (run.count - done) * kPageSize);
      } catch (const Failure& failure) {
        if (failure.error().code == Code::corrupt) mark_damaged(blob.name);
        throw;
      }
      const uint64_t offset = (run.page + done) * kPageSize;
      take(offset, pages.substr(0, part.size - offset));
      done += pages.size() / kPageSize;
    }
  }
}

std::string Blobs::check_file(const Blob& file) {
  const std::string now = stamp(file.name);
  if (const std::lock_guard lock(mutex_); !now.empty() && checked_[file.name] == now) return path(file.name);
  if (now.empty() || digest_of_file(path(file.name)) != digest_in(file.name)) {
    mark_damaged(file.name);
    throw Failure(Code::corrupt, cat(path(file.name), now.empty() ? " is missing" : " fails its checksum"));
  }
  mark_checked(file.name);
  return path(file.name);
}

std::string Blobs::check_file(const Manifest& manifest, std::string_view role) {
  if (const Blob* file = manifest.file(role)) return check_file(*file);
  throw Failure(Code::corrupt, cat("it has no ", role));
}

void Blobs::check_pages(const Manifest& manifest) {
  std::vector<std::vector<Run>> runs = manifest.runs_by_pack();
  for (uint32_t index = 0; index < manifest.packs.size(); ++index) {
    const std::string& name = manifest.packs[index].name;
    const std::string now = stamp(name);
    if (damaged(name)) continue;
    if (const std::lock_guard lock(mutex_); !now.empty() && checked_[name] == now) continue;
    try {
      read(manifest, {.size = UINT64_MAX, .runs = std::move(runs[index])},
           [](uint64_t /*offset*/, std::string_view /*checked*/) {});
      mark_checked(name);
    } catch (const Failure& failure) {
      if (failure.error().code != Code::corrupt) throw;
    }
  }
}

void Blobs::require_undamaged(const Manifest& manifest) const {
  for (const auto* blobs : {&manifest.packs, &manifest.files}) {
    for (const Blob& blob : *blobs) {
      if (damaged(blob.name))
        throw Failure(Code::corrupt,
                      cat("it builds on ", path(blob.name),
                          ", which is damaged; put that back from a copy, or copy the sandbox's files out"));
    }
  }
}

bool Blobs::damaged(const std::string& name) const {
  const std::lock_guard lock(mutex_);
  const auto mark = damaged_.find(name);
  return mark != damaged_.end() && mark->second == stamp(name);
}

void Blobs::mark_damaged(const std::string& name) {
  const std::lock_guard lock(mutex_);
  damaged_[name] = stamp(name);
  checked_.erase(name);
}

void Blobs::mark_checked(const std::string& name) {
  std::string now = stamp(name);
  const std::lock_guard lock(mutex_);
  checked_[name] = std::move(now);
  damaged_.erase(name);
}

// Not the time of its last change of any kind, as machines link to a workspace.
std::string Blobs::stamp(const std::string& name) const {
  struct stat status {};
  if (stat(path(name).c_str(), &status) != 0) return {};
  return cat(status.st_ino, " ", status.st_size, " ", status.st_mtim.tv_sec, " ", status.st_mtim.tv_nsec, "\n");
}

std::string Blobs::stamp(const Manifest& manifest) const {
  std::string all;
  for (const auto* blobs : {&manifest.packs, &manifest.files}) {
    for (const Blob& blob : *blobs) all += stamp(blob.name);
  }
  return hex(hash_of(all).bytes());
}

}  // namespace sandpool::store
