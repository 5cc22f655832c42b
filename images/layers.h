// Makes a root file system of layers, in a jail. Blocks.
#pragma once

#include "images/cache.h"
#include "images/plan.h"
#include "jail/jail.h"

namespace sandpool::images {

struct Layer {
  /// With a tar archive: `image` or `changes` to lay it on top, `copy` to copy it in, or `place` for what `select`
  /// gave. With a plain file: `program` or `text`. With none: `folder`, `folders` or `hide`.
  std::string kind;
  std::string title;
  std::shared_ptr<Fd> file;
  std::string to;
  std::string owner;
  int64_t time = 0;
  std::string mode;
  std::string name;  ///< Of a `text`.
};

/// Leaves root.erofs in `folder`. gVisor can open no file that has extended `attributes`.
void pack(const jail::Jail& jail, const std::vector<Layer>& layers, uint64_t limit, bool attributes,
          const std::string& folder, const BuildControl& control);

/// Gives an archive to `place` for each selection from the files of those layers. Each comes with its step's title.
std::vector<Fd> select(const jail::Jail& jail, std::vector<Layer> layers,
                       const std::vector<std::pair<std::string, Selection>>& selections, uint64_t limit,
                       const std::string& folder, const BuildControl& control);

/// Makes the file `image`, an ext4 file system of that size with the archive's files as root's. `folder` must be on the
/// same file system.
void pack_volume(const jail::Jail& jail, const Fd& archive, uint64_t size, const std::string& folder,
                 const std::string& image, const BuildControl& control);

/// As `pack` does, for a workspace's archive, with all files as root's. Returns the image, which has no name.
Fd pack_workspace(const jail::Jail& jail, const Fd& archive, uint64_t limit, const std::string& folder,
                  const BuildControl& control);

}  // namespace sandpool::images
