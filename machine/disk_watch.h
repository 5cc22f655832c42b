// Whether the disk that holds the sandboxes' own disks has room. It logs each change.
#pragma once

#include "core/error.h"
#include "io/loop.h"

namespace sandpool::machine {

/// Writes start to fail a little before the last byte is taken, so a disk with less than this counts as full.
inline constexpr uint64_t kLeastFreeDisk = 16 * kMiB;

struct DiskSpace {
  uint64_t free_bytes = 0;
  bool full = false;  ///< Of bytes or of inodes.
};

/// A local file system answers this from memory, so the loop may ask.
DiskSpace disk_space(const std::string& folder);

class DiskWatch {
 public:
  DiskWatch(io::Loop& loop, std::string folder);

  DiskSpace look();
  /// Throws `no_space`. `outcome` completes "..., so".
  void require_room(std::string_view outcome);

 private:
  void tick();

  std::string folder_;
  bool was_full_ = false;
  io::Timer ticker_;
};

}  // namespace sandpool::machine
