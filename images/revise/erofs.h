// Changes files in an uncompressed EROFS image, as mkfs.erofs makes it for a workspace. Linux's fs/erofs/erofs_fs.h has
// the format. Whatever is replaced or removed is overwritten with zeros, as the guest can read its whole disk.
#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "images/revise/blocks.h"

namespace sandpool::images {

/// Everything throws Failure, also for an image that has a feature which this does not know.
class Erofs {
 public:
  using Path = std::span<const std::string>;

  struct File {
    mode_t mode = 0;
    int64_t time = 0;
    uint64_t size = 0;
    /// Gives the next piece of a file's contents, or of a link's target.
    std::function<std::string_view()> read;
  };

  explicit Erofs(Blocks& blocks);

  /// Makes any missing folders on the way. A folder that replaces a folder keeps what is in it.
  void put(Path path, const File& file);
  void remove(Path path);
  /// Writes the folders that have changed.
  void finish();

 private:
  struct Inode {
    uint64_t offset = 0;
    size_t own_size = 0;
    mode_t mode = 0;
    uint64_t size = 0;
    uint64_t first_block = 0;
    uint64_t tail = 0;  ///< So many of its last bytes follow the inode itself.
    uint32_t links = 0;
  };
  struct Entry {
    uint64_t inode = 0;
    uint8_t type = 0;
  };
  struct Folder {
    std::map<std::string, Entry> entries;
    bool changed = false;
  };

  Inode inode_at(uint64_t number) const;
  Folder& folder_at(uint64_t number);
  /// None if it is missing and is not to be `made`.
  std::optional<uint64_t> find_folder(Path path, bool made);
  uint64_t add(uint64_t parent, const std::string& name, const File& file);
  void erase(uint64_t number, size_t depth);
  void erase_data(const Inode& inode);
  uint64_t allocate(uint64_t size);
  void write_folder(uint64_t number, const Folder& folder);

  Blocks& blocks_;
  uint64_t inodes_start_;
  uint64_t root_;
  std::map<uint64_t, Folder> folders_;
  /// The first block of each run that has been erased, by the run's length.
  std::multimap<uint64_t, uint64_t> free_runs_;
  uint64_t next_inode_offset_ = 0;
};

}  // namespace sandpool::images
