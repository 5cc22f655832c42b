// The files that a machine starts with: a snapshot's, or those for a boot. All of this blocks.
#pragma once

#include "vmm/vmm_process.h"

namespace sandpool::vmm {

/// Those that `Machine::save` wrote there.
Parts open_parts(const std::string& folder);
/// As `Backend::load` takes them.
Parts loadable(const Backend& backend, const Parts& files);

/// Gives a machine that is to boot the blueprint's disks, or else empty ones.
void add_boot_disk(const OwnedFolder& own, const Blueprint& blueprint, const jail::Jail& jail);
/// Puts a link to the image behind the workspace disk of the machine in `folder`. With none, that disk is one hole.
void link_workspace(const std::string& folder, const std::string& image);
/// Copies the image into that hole instead.
void fill_workspace(const std::string& folder, const std::string& image);
/// What mke2fs may do as it makes that.
jail::Policy formatter_policy();

/// For a VMM that may hold this many `copies` of its guest's memory.
jail::Bounds bounds_for(const Blueprint& blueprint, uint64_t copies);

/// Each descriptor that it returns has a position of its own.
class CloneFiles {
 public:
  CloneFiles(const Blueprint& blueprint, Parts parts);

  /// Makes the clone's own disks, if the snapshot has one, and tells the recipe of its memory and lane.
  void add_to(ProcessMachine::Recipe& recipe, const OwnedFolder& own) const;
  Fd root() const { return reopen(root_); }
  /// Throws `corrupt` if there is none.
  Fd part(std::string_view name) const;
  const Parts& parts() const { return parts_; }

 private:
  Parts parts_;
  Fd root_;
  std::string workspace_;
};

}  // namespace sandpool::vmm
