#include "machine/disk_watch.h"

#include <sys/statvfs.h>

#include "core/logs/log.h"
#include "core/text.h"

namespace sandpool::machine {

DiskSpace disk_space(const std::string& folder) {
  struct statvfs disk {};
  if (statvfs(folder.c_str(), &disk) != 0) return {};
  const uint64_t free_bytes = disk.f_bavail * disk.f_frsize;
  // A file system with no bound on one or the other reports a total of 0.
  return {free_bytes, (disk.f_blocks > 0 && free_bytes < kLeastFreeDisk) || (disk.f_files > 0 && disk.f_favail == 0)};
}

DiskWatch::DiskWatch(io::Loop& loop, std::string folder) : folder_(std::move(folder)), ticker_(loop) { tick(); }

void DiskWatch::tick() {
  ticker_.after(Millis(1000), [this] { tick(); });
  look();
}

DiskSpace DiskWatch::look() {
  const DiskSpace space = disk_space(folder_);
  if (std::exchange(was_full_, space.full) == space.full) return space;
  if (space.full) {
    log::error("the disk is full, and sandboxes that write to it wait until it has room", {{"folder", folder_}});
  } else {
    log::info("the disk has room again", {{"folder", folder_}, {"free_bytes", space.free_bytes}});
  }
  return space;
}

void DiskWatch::require_room(std::string_view outcome) {
  if (!look().full) return;
  throw Failure({Code::no_space,
                 cat("the host's disk is full, so ", outcome,
                     "; release sandboxes, delete checkpoints, or have the operator free some space"),
                 "ENOSPC"});
}

}  // namespace sandpool::machine
