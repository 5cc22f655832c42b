#include "io/files.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <mutex>

#include "core/error.h"
#include "core/ids.h"
#include "core/paths.h"
#include "core/text.h"
#include "io/child.h"

namespace sandpool::io {
std::vector<Extent> data_extents(const Fd& file) {
  std::vector<Extent> extents;
  for (off_t start = 0; (start = lseek(file.get(), start, SEEK_DATA)) >= 0;) {
    const off_t end = check(lseek(file.get(), start, SEEK_HOLE), "cannot find a file's holes");
    extents.push_back({static_cast<uint64_t>(std::exchange(start, end)), static_cast<uint64_t>(end)});
  }
  if (errno != ENXIO) check(-1, "cannot find a file's data");
  return extents;
}

void copy_sparse(const Fd& from, const Fd& to, const std::string& name) {
  if (ioctl(to.get(), FICLONE, from.get()) == 0) return;  // where the file system can share blocks
  check(ftruncate(to.get(), static_cast<off_t>(size_of(from))), "cannot write", name);
  for (const Extent& extent : data_extents(from)) {
    auto at = static_cast<off_t>(extent.start);
    check(lseek(to.get(), at, SEEK_SET), "cannot write", name);
    while (at < static_cast<off_t>(extent.end)) {
      if (check(sendfile(to.get(), from.get(), &at, extent.end - at), "cannot write", name) == 0)
        throw Failure(Code::io_error, cat("the source of ", name, " has been cut short; restart the daemon"));
    }
  }
}

Fd memory_file(std::string_view name) {
  return Fd(check(memfd_create(cat("sandpool-", name).c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING), "cannot make the file",
                  name));
}

std::shared_ptr<char> map_new_page(const Fd& file) {
  write_at(file, kPageSize - 1, std::string(1, '\0'), "a file in memory");
  void* page = mmap(nullptr, kPageSize, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  check(page == MAP_FAILED ? -1 : 0, "cannot map a file in memory");
  *static_cast<volatile char*>(page) = 0;
  return {static_cast<char*>(page), [](char* start) { munmap(start, kPageSize); }};
}

void seal(const Fd& file) {
  check(fcntl(file.get(), F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), "cannot seal a file");
}

Fd nameless_file(const std::string& folder) {
  const std::string path = cat(folder, "/", new_sandbox_id());
  Fd file = open_file(path, O_RDWR | O_CREAT | O_EXCL);
  unlink(path.c_str());
  return file;
}

Fd fixed_size_memory(const char* name, uint64_t size) {
  Fd file = memory_file(name);
  check(ftruncate(file.get(), static_cast<off_t>(size)), "cannot make", name);
  check(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), "cannot seal", name);
  return file;
}

Fd reopen(const Fd& file) { return open_file(fd_path(file.get()), O_RDONLY); }
Fd duplicate(const Fd& file) { return Fd(check(fcntl(file.get(), F_DUPFD_CLOEXEC, 3), "cannot copy a descriptor")); }
std::string fd_path(int fd) { return cat("/proc/self/fd/", fd); }

Fd open_untrusted(const std::string& path) {
  const Fd found = open_file(path, O_PATH | O_NOFOLLOW);
  struct stat status {};
  check(fstat(found.get(), &status), "cannot open", path);
  if (!S_ISREG(status.st_mode)) throw Failure(Code::io_error, path + " is not a plain file");
  return reopen(found);
}

Fd create_sparse(const std::string& path, uint64_t size) {
  Fd file = open_file(path, O_RDWR | O_CREAT | O_EXCL);
  check(ftruncate(file.get(), static_cast<off_t>(size)), "cannot write", path);
  return file;
}

void punch_zeros(const std::string& path) {
  constexpr off_t kPage = kPageSize;
  static constexpr std::array<char, kPage> kZeros{};
  const Fd file = open_file(path, O_RDWR);
  std::array<char, kPage> page{};
  for (const Extent& extent : data_extents(file)) {
    const auto end = static_cast<off_t>(extent.end);
    auto zeros_from = static_cast<off_t>(extent.start);
    for (off_t at = zeros_from; at < end + kPage; at += kPage) {
      if (at < end && pread(file.get(), page.data(), kPage, at) == kPage && page == kZeros) continue;
      // A file system that cannot punch holes only keeps the zeros.
      if (at > zeros_from)
        fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, zeros_from, at - zeros_from);
      zeros_from = at + kPage;
    }
  }
}

void keep_file(const std::string& from, const std::string& to, std::string_view name) {
  const std::string path = cat(to, "/", name);
  check(rename(cat(from, "/", name).c_str(), path.c_str()), "cannot keep", path);
  check(lchown(path.c_str(), geteuid(), getegid()), "cannot take back", path);
  punch_zeros(path);
}

void keep_made_file(const std::string& from, const std::string& to, std::string_view name) {
  const std::string path = cat(to, "/", name);
  copy_sparse(open_untrusted(cat(from, "/", name)), open_file(path, O_WRONLY | O_CREAT | O_EXCL), path);
  punch_zeros(path);
}

Fd archive_files(const std::string& folder, const std::vector<std::string>& paths, const std::string& room) {
  const Fd list = memory_file("paths");
  std::string text;
  for (const std::string& path : paths) text.append("./").append(path).push_back('\0');
  write_at(list, 0, text, "a list of files");
  Fd file = nameless_file(room);
  run_tool({.argv = {find_program("tar").value_or("/bin/tar"), "--create", "--file=" + fd_path(3), "--format=gnu",
                     "--mtime=@0", "--owner=0", "--group=0", "--numeric-owner", "--no-recursion", "--null",
                     "--no-unquote", "--files-from=-"},
            .folder = folder,
            .fds = {list.get(), -1, -1, file.get()}},
           {std::chrono::hours(1)});
  return file;
}

OwnedFolder::OwnedFolder(std::string path) : path_(std::move(path)) {
  check(mkdir(path_.c_str(), 0700), "cannot make the folder", path_);
}

void OwnedFolder::link(std::string_view name, const std::string& target) const {
  check(symlink(target.c_str(), (*this / name).c_str()), "cannot make", *this / name);
}

// Removing takes descriptors, and there may be none. What is left then goes with a later folder, or at the next start.
OwnedFolder::~OwnedFolder() {
  static std::mutex mutex;
  static std::vector<std::string> leftovers;
  const auto remove = [](const std::string& path) {
    std::error_code error;
    // A worker that is giving up may be removing a folder of its own in there.
    for (int tries = 0; tries < 8 && (tries == 0 || error == std::errc::no_such_file_or_directory); ++tries)
      std::filesystem::remove_all(path, error);
    return !error;
  };
  const bool removed = remove(path_);
  const std::lock_guard lock(mutex);
  if (removed) {
    std::erase_if(leftovers, remove);
    return;
  }
  // Its name may be used again.
  std::string aside = cat(parent_path(path_), "/", new_sandbox_id());
  if (rename(path_.c_str(), aside.c_str()) == 0) leftovers.push_back(std::move(aside));
}

}  // namespace sandpool::io
