// Where a guest that has no disks keeps its copy of each volume.
#pragma once

#include "core/text.h"
#include "guest/boot/mounts.h"

namespace sandpool::guest {

inline std::string folder_of_copy(const std::string& disk) { return cat(kOwnScratch, "/", disk); }

}  // namespace sandpool::guest
