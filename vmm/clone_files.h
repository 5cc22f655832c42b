// The files that a machine starts with: a snapshot's, or those for a boot. All of this blocks.
#pragma once

#include "store/manifest.h"
#include "vmm/vmm_process.h"

namespace sandpool::vmm {

store::Hardware hardware_of(const MachineSpec& spec, const Backend& backend);

/// Those that `Vmm::save` wrote there.
store::Parts open_parts(const std::string& folder);
/// As `Backend::load` takes them.
store::Parts loadable(const Backend& backend, const store::Parts& files);

/// Gives a machine that is to boot the spec's disks, or else empty ones.
void add_boot_disk(const io::OwnedFolder& own, const MachineSpec& spec, const jail::Jail& jail);
/// Puts a link to the image behind the workspace disk of the machine in `folder`. With none, that disk is one hole.
void link_workspace(const std::string& folder, const std::string& image);
/// Copies the image into that hole instead.
void fill_workspace(const std::string& folder, const std::string& image);
/// What mke2fs may do as it makes that.
jail::Policy formatter_policy();

/// For a VMM that may hold this many `copies` of its guest's memory.
jail::ResourceLimits bounds_for(const MachineSpec& spec, uint64_t copies);

/// Each descriptor that it returns has a position of its own.
class CloneFiles {
 public:
  CloneFiles(const MachineSpec& spec, store::Parts parts);

  /// Makes the clone's own disks, if the snapshot has one, and tells the process of its memory and lane.
  void add_to(VmmProcess::ProcessSpec& process, const io::OwnedFolder& own) const;
  Fd root() const { return io::reopen(root_); }
  /// Throws `corrupt` if there is none.
  Fd part(std::string_view name) const;
  const store::Parts& parts() const { return parts_; }

 private:
  store::Parts parts_;
  Fd root_;
  std::string workspace_;
};

}  // namespace sandpool::vmm
