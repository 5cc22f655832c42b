// What sandpool-revise leaves in its folder for the daemon.
#pragma once

#include "core/units.h"

namespace sandpool::images {

inline constexpr uint64_t kBlock = 4 * kKiB;

/// Where a block of the new image is.
enum BlockState : char { kKept = 'k', kChanged = 'c', kZeros = 'z' };

// For an image: a `BlockState` for each block, and a sparse file that has each changed block at its offset.
inline constexpr const char* kBlockStatesFile = "states";
inline constexpr const char* kChangedBlocksFile = "changed";
// For an archive: all of the new one.
inline constexpr const char* kRevisedArchiveFile = "archive";

}  // namespace sandpool::images
