// Makes a root file system of layers, in a jail. Blocks.
#pragma once

#include "images/cache.h"
#include "jail/jail.h"

namespace sandpool::images {

struct Layer {
  /// `image` or `changes` for a tar archive to lay on top, `copy` for one to copy in, `program` for a plain file, or
  /// `folder`, which has no file.
  std::string kind;
  std::string title;
  Fd file;
  std::string to;
  std::string owner;
  int64_t time = 0;
};

/// Leaves root.erofs in `folder`. gVisor can open no file that has extended `attributes`.
void pack(const jail::Jail& jail, const std::vector<Layer>& layers, uint64_t limit, bool attributes,
          const std::string& folder, const BuildControl& control);

/// Likewise for a workspace's archive, with all files as root's. Returns the image, which has no name.
Fd pack_workspace(const jail::Jail& jail, const Fd& archive, uint64_t limit, const std::string& folder,
                  const BuildControl& control);

}  // namespace sandpool::images
