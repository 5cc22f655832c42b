// The files behind machines: sealed copies of a snapshot, and sparse scratch disks. All of this blocks.
#pragma once

#include <cstdint>
#include <vector>

#include "core/fd.h"

namespace sandpool::vmm {

/// In a snapshot's folder and in a machine's.
inline constexpr std::string_view kScratchFile = "scratch";
inline constexpr std::string_view kMemoryFile = "memory";
inline constexpr std::string_view kStateFile = "devices";

/// A copy in memory that nobody can write to or resize, even with a descriptor that is open for writing.
Fd sealed_copy(const std::string& path);
/// An empty file in memory, which takes up only what is written and which nobody can resize.
Fd fixed_size_memory(const char* name, uint64_t size);
/// A descriptor for reading the same file, with a position of its own.
Fd reopen(const Fd& file);
/// A second descriptor for the same open file.
Fd duplicate(const Fd& file);
/// How a process names one of its own descriptors.
std::string fd_path(int fd);
Fd create_sparse(const std::string& path, uint64_t size);
/// Gives back the space of a file's all-zero pages.
void punch_zeros(const std::string& path);
/// Moves a file from a machine's folder into a snapshot's, without its zeros.
void keep_file(const std::string& from, const std::string& to, std::string_view name);

/// A raw ext4 image, because that is the one disk format that every VMM reads.
void format_scratch(const std::string& path, uint64_t size);

/// Makes private copies of a sparse disk, at a cost that depends on its data and not on its size.
class DiskCloner {
 public:
  explicit DiskCloner(const std::string& path);
  void clone_to(const std::string& path) const;

  struct Extent {
    off_t start;
    off_t end;
  };

 private:
  Fd source_;
  off_t size_;
  std::vector<Extent> extents_;
};

/// A folder that is made with this object and removed, with its contents, by it.
class OwnedFolder {
 public:
  explicit OwnedFolder(std::string path);
  OwnedFolder(const OwnedFolder&) = delete;
  OwnedFolder& operator=(const OwnedFolder&) = delete;
  ~OwnedFolder();

  /// Makes `name` a symbolic link.
  void link(std::string_view name, const std::string& target) const;
  const std::string& path() const { return path_; }
  std::string operator/(std::string_view name) const { return std::string(path_).append("/").append(name); }

 private:
  std::string path_;
};

}  // namespace sandpool::vmm
