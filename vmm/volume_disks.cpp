#include "vmm/volume_disks.h"

#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"
#include "core/text.h"

namespace sandpool::vmm {

std::vector<VolumeDisk> list_disks(const VolumeDisks& counts) {
  std::vector<VolumeDisk> disks;
  for (uint64_t i = 0; i < counts.read_only; ++i) disks.push_back({cat("read", i), false});
  for (uint64_t i = 0; i < counts.writable; ++i) disks.push_back({cat("write", i), true});
  return disks;
}

void link_volume(const std::string& folder, const VolumeFile& volume) {
  const std::string path = cat(folder, "/", volume.disk.file());
  if (make_folders(parent_path(path), 0700)) check(chmod(parent_path(path).c_str(), 0755), "cannot open up", path);
  unlink(path.c_str());
  check(link(volume.image.c_str(), path.c_str()), "the state folder must be on one file system; cannot link",
        volume.image);
}

}  // namespace sandpool::vmm
