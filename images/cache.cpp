#include "images/cache.h"

#include <fcntl.h>
#include <nettle/sha2.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <optional>
#include <set>
#include <thread>

#include "core/error.h"
#include "core/ids.h"
#include "core/paths.h"
#include "core/text.h"
#include "core/units.h"

namespace sandpool::images {
namespace {

namespace fs = std::filesystem;

// Part of every key too, so that versions with different layouts can share a cache.
constexpr std::string_view kFormat = "sandpool cache 1";
constexpr std::string_view kPartial = ".partial";
constexpr size_t kKeySize = 32;
constexpr auto kLongestWait = std::chrono::hours(1);

enum class Right { use, build };

/// Each key has two bytes of one lock file, so there are no lock files to remove. A lock ends with its descriptor.
bool try_lock(const Fd& file, const std::string& key, Right right, short type) {
  const auto offset =
      static_cast<off_t>(std::stoull(key.substr(0, 15), nullptr, 16) * 2 + (right == Right::build ? 1 : 0));
  const struct flock range { .l_type = type, .l_whence = SEEK_SET, .l_start = offset, .l_len = 1 };
  if (fcntl(file.get(), F_OFD_SETLK, &range) == 0) return true;
  if (errno != EAGAIN && errno != EACCES) check(-1, "cannot lock the cache");
  return false;
}

Fd open_locks(const std::string& root) { return open_file(root + "/locks", O_RDWR | O_CREAT); }

Fd wait_for_lock(const std::string& root, const std::string& key, Right right, const BuildControl& control) {
  Fd file = open_locks(root);
  const TimePoint deadline = Clock::now() + kLongestWait;
  for (bool first = true; !try_lock(file, key, right, right == Right::use ? F_RDLCK : F_WRLCK); first = false) {
    if (first) control.progress("waiting for another build of the same files");
    if (control.stop.stop_requested()) throw Failure(Code::cancelled, "the build was interrupted");
    if (Clock::now() > deadline)
      throw Failure(Code::timeout, cat("another process has locked ", root, " for an hour; end it"));
    std::this_thread::sleep_for(Millis(50));
  }
  return file;
}

std::string manifest_of(const std::string& folder, std::string_view build_id) {
  std::set<std::string> lines;
  for (const auto& file : fs::recursive_directory_iterator(folder)) {
    const std::string name = file.path().string().substr(folder.size() + 1);
    if (file.is_regular_file() && name != "manifest") lines.insert(cat(name, " ", file.file_size()));
  }
  return cat(kFormat, "\n", build_id, "\n", join(lines, "\n"), "\n");
}

std::optional<std::string> build_id_if_whole(const std::string& folder) {
  if (access((folder + "/manifest").c_str(), R_OK) != 0) return {};
  const std::string manifest = read_text(folder + "/manifest");
  const auto lines = split(manifest, '\n');
  if (lines.size() < 2 || manifest != manifest_of(folder, lines[1])) return {};
  return std::string(lines[1]);
}

void publish(const std::string& partial, const std::string& folder) {
  write_text(partial + "/manifest", manifest_of(partial, hex(random_bytes(16))));
  for (const auto& file : fs::recursive_directory_iterator(partial)) flush_to_disk(file.path());
  flush_to_disk(partial);
  fs::remove_all(folder);
  fs::rename(partial, folder);
  flush_to_disk(parent_path(folder));
}

uint64_t space_of(const fs::path& folder) {
  uint64_t bytes = 0;
  std::error_code ignored;
  for (fs::recursive_directory_iterator file(folder, ignored); file != fs::end(file); file.increment(ignored)) {
    if (struct stat status{}; lstat(file->path().c_str(), &status) == 0) bytes += status.st_blocks * S_BLKSIZE;
  }
  return bytes;
}

}  // namespace

Digester::Digester() : state_(std::make_shared<sha256_ctx>()) { sha256_init(state_.get()); }

void Digester::add(std::string_view bytes) {
  sha256_update(state_.get(), bytes.size(), reinterpret_cast<const uint8_t*>(bytes.data()));
}

std::string Digester::finish() {
  std::array<uint8_t, kKeySize / 2> bytes{};
  sha256_digest(state_.get(), bytes.size(), bytes.data());
  return hex({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

std::string digest(std::string_view bytes) {
  Digester digester;
  digester.add(bytes);
  return digester.finish();
}

std::string digest_of(const Fd& file) {
  Digester digester;
  std::string buffer(256 * kKiB, '\0');
  for (uint64_t at = 0; at < size_of(file); at += buffer.size()) digester.add(read_at(file, at, buffer, "a file"));
  return digester.finish();
}

void tidy(const Cache& cache) {
  const std::string& root = cache.root;
  std::error_code ignored;
  std::vector<std::pair<fs::file_time_type, fs::path>> by_use;
  for (const auto& entry : fs::directory_iterator(root, ignored))
    by_use.emplace_back(entry.last_write_time(ignored), entry);
  std::ranges::sort(by_use, std::greater());
  size_t spare = 0;
  uint64_t bytes = 0;
  for (const auto& [used, path] : by_use) {
    const std::string key = path.stem();
    const bool partial = path.extension() == kPartial;
    const bool ours = key.size() == kKeySize && key.find_first_not_of("0123456789abcdef") == std::string::npos &&
                      (partial || !path.has_extension());
    const Fd lock = open_locks(root);
    if (!ours || !try_lock(lock, key, Right::use, F_WRLCK)) continue;
    if (partial || ++spare > cache.spare_entries || (bytes += space_of(path)) > cache.spare_bytes)
      fs::remove_all(path, ignored);
  }
}

CacheEntry cached(const Cache& cache, std::string_view inputs, const BuildControl& control,
                  const std::function<void(const std::string&)>& build) {
  const std::string& root = cache.root;
  make_folders(root, 0700);
  const std::string key = digest(cat(kFormat, "\n", digest(cache.scope), inputs));
  const std::string folder = cat(root, "/", key);
  Fd in_use = wait_for_lock(root, key, Right::use, control);
  const Fd building = wait_for_lock(root, key, Right::build, control);
  if (cache.fresh || !build_id_if_whole(folder)) {
    const std::string partial = cat(folder, kPartial);
    tidy(cache);
    fs::remove_all(partial);
    make_folders(partial, 0700);
    try {
      build(partial);
      publish(partial, folder);
    } catch (...) {
      std::error_code ignored;
      fs::remove_all(partial, ignored);
      throw;
    }
  }
  utimensat(AT_FDCWD, folder.c_str(), nullptr, 0);
  return {folder, build_id_if_whole(folder).value(), std::move(in_use)};
}

}  // namespace sandpool::images
