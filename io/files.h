// Sparse files, sealed files in memory, and folders that remove themselves. All of this blocks.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/fd.h"
#include "core/units.h"

namespace sandpool::io {

struct Extent {
  uint64_t start;
  uint64_t end;
};

std::vector<Extent> data_extents(const Fd& file);
/// Makes `to` a copy, with the same holes. `name` is for errors.
void copy_sparse(const Fd& from, const Fd& to, const std::string& name);

/// An empty file in memory, which takes up only what is written.
Fd memory_file(std::string_view name);
/// Gives such a file its first page, of zeros. A store there is a write to the file that needs no fault.
std::shared_ptr<char> map_new_page(const Fd& file);
/// From now on nobody can write to such a file or resize it, even with a descriptor that is open for writing.
void seal(const Fd& file);
/// A file in `folder` that has no name, and so ends with its descriptors.
Fd nameless_file(const std::string& folder);
/// A file in memory that nobody can resize.
Fd fixed_size_memory(const char* name, uint64_t size);
/// A descriptor for reading the same file, with a position of its own.
Fd reopen(const Fd& file);
/// Opens a file that a VMM has had its hands on, and refuses a link or a device in its place.
Fd open_untrusted(const std::string& path);
/// A second descriptor for the same open file.
Fd duplicate(const Fd& file);
/// How a process names one of its own descriptors.
std::string fd_path(int fd);
Fd create_sparse(const std::string& path, uint64_t size);
/// Gives back the space of a file's all-zero pages.
void punch_zeros(const std::string& path);
/// Moves a file from a machine's folder into a snapshot's, without its zeros.
void keep_file(const std::string& from, const std::string& to, std::string_view name);
/// Likewise for one that the VMM has made, which is copied.
void keep_made_file(const std::string& from, const std::string& to, std::string_view name);

/// A tar archive of these paths in `folder`, and not of what is below them, with no owners and no times. It is a
/// nameless file in `room`.
Fd archive_files(const std::string& folder, const std::vector<std::string>& paths, const std::string& room);

/// A folder that is made with this object and removed, with its contents, by it.
class OwnedFolder {
 public:
  explicit OwnedFolder(std::string path);
  /// For one that is there already.
  struct Existing {};
  OwnedFolder(std::string path, Existing /*tag*/) : path_(std::move(path)) {}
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

}  // namespace sandpool::io
