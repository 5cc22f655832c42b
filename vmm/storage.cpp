#include "vmm/storage.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <filesystem>

#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"
#include "io/child.h"

namespace sandpool::vmm {
namespace {

using Extent = DiskCloner::Extent;
constexpr off_t kPage = 4096;

off_t size_of(const Fd& file) { return check(lseek(file.get(), 0, SEEK_END), "cannot find a file's size"); }

std::vector<Extent> data_extents(const Fd& file) {
  std::vector<Extent> extents;
  for (off_t start = 0; (start = lseek(file.get(), start, SEEK_DATA)) >= 0; start = extents.back().end) {
    extents.push_back({start, check(lseek(file.get(), start, SEEK_HOLE), "cannot find a file's holes")});
  }
  if (errno != ENXIO) check(-1, "cannot find a file's data");
  return extents;
}

void copy_extents(const Fd& from, const Fd& to, off_t size, const std::vector<Extent>& extents,
                  const std::string& name) {
  check(ftruncate(to.get(), size), "cannot write", name);
  for (const Extent& extent : extents) {
    check(lseek(to.get(), extent.start, SEEK_SET), "cannot write", name);
    for (off_t at = extent.start; at < extent.end;) {
      if (check(sendfile(to.get(), from.get(), &at, extent.end - at), "cannot write", name) == 0) {
        throw Failure(Code::io_error, cat("the source of ", name, " has been cut short; restart the daemon"));
      }
    }
  }
}

}  // namespace

Fd sealed_copy(const std::string& path) {
  const Fd source = open_file(path, O_RDONLY);
  Fd copy(check(memfd_create(cat("sandpool-", base_name(path)).c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING), "cannot load",
                path));
  copy_extents(source, copy, size_of(source), data_extents(source), "a copy in memory of " + path);
  check(fcntl(copy.get(), F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), "cannot seal", path);
  return copy;
}

Fd fixed_size_memory(const char* name, uint64_t size) {
  Fd file(check(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING), "cannot make", name));
  check(ftruncate(file.get(), static_cast<off_t>(size)), "cannot make", name);
  check(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), "cannot seal", name);
  return file;
}

Fd reopen(const Fd& file) { return open_file(fd_path(file.get()), O_RDONLY); }
Fd duplicate(const Fd& file) { return Fd(check(fcntl(file.get(), F_DUPFD_CLOEXEC, 3), "cannot copy a descriptor")); }
std::string fd_path(int fd) { return cat("/proc/self/fd/", fd); }

Fd create_sparse(const std::string& path, uint64_t size) {
  Fd file = open_file(path, O_RDWR | O_CREAT | O_EXCL);
  check(ftruncate(file.get(), static_cast<off_t>(size)), "cannot write", path);
  return file;
}

void punch_zeros(const std::string& path) {
  static constexpr std::array<char, kPage> kZeros{};
  const Fd file = open_file(path, O_RDWR);
  std::array<char, kPage> page{};
  for (const Extent& extent : data_extents(file)) {
    off_t zeros_from = extent.start;
    for (off_t at = extent.start; at < extent.end + kPage; at += kPage) {
      if (at < extent.end && pread(file.get(), page.data(), kPage, at) == kPage && page == kZeros) continue;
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
  punch_zeros(path);
}

void format_scratch(const std::string& path, uint64_t size) {
  const auto mke2fs = find_program("mke2fs");
  if (!mke2fs) throw Failure(Code::unsupported, "mke2fs is missing; install the Debian package e2fsprogs");
  create_sparse(path, size);
  // The disk never outlives its machine's memory, so it needs no journal and no spare superblocks.
  io::run_tool({.argv = {*mke2fs, "-q", "-t", "ext4", "-b", "4096", "-I", "256", "-i", "8192", "-m", "0", "-O",
                         "^has_journal,^resize_inode,sparse_super2", "-E",
                         "lazy_itable_init=1,nodiscard,num_backup_sb=0,root_owner=0:0", "--", base_name(path)},
                .folder = parent_path(path)});
}

DiskCloner::DiskCloner(const std::string& path)
    : source_(open_file(path, O_RDONLY)), size_(size_of(source_)), extents_(data_extents(source_)) {}

void DiskCloner::clone_to(const std::string& path) const {
  copy_extents(source_, open_file(path, O_WRONLY | O_CREAT | O_EXCL), size_, extents_, path);
}

OwnedFolder::OwnedFolder(std::string path) : path_(std::move(path)) {
  check(mkdir(path_.c_str(), 0700), "cannot make the folder", path_);
}

void OwnedFolder::link(std::string_view name, const std::string& target) const {
  check(symlink(target.c_str(), (*this / name).c_str()), "cannot make", *this / name);
}

OwnedFolder::~OwnedFolder() {
  std::error_code left_for_the_next_start;
  std::filesystem::remove_all(path_, left_for_the_next_start);
}

}  // namespace sandpool::vmm
