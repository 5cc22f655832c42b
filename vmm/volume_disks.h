// The disks that every machine has for volumes. Each is one large hole until a volume takes its place.
#pragma once

#include "config/config.h"
#include "io/files.h"

namespace sandpool::vmm {

struct VolumeDisk {
  std::string name;  ///< Its serial number.
  bool writable = false;

  /// In a machine's folder, for a volume's image. A VMM can write only to what was there at its launch.
  std::string file() const { return writable ? name + ".image" : "given/" + name; }
};

std::vector<VolumeDisk> list_disks(const VolumeDisks& counts);

struct VolumeFile {
  VolumeDisk disk;
  std::string image;
  uint64_t size = 0;
  /// Otherwise the disk starts as a hole, and `Vmm::insert_volume` follows.
  bool is_there_at_launch = false;
};

/// Puts a link to the image in the machine's folder. Blocks.
void link_volume(const std::string& folder, const VolumeFile& volume);

}  // namespace sandpool::vmm
