// Gives one machine its volumes, whatever its saved memory remembers of earlier ones.
//
// A saved guest has a picture of each volume that it had mounted. If the volume has changed since, to write from that
// picture would corrupt it. So such a guest starts with an empty disk in its place, and gets the volume only after it
// has let go of the old mount.
#pragma once

#include "workspaces/volumes.h"

namespace sandpool::workspaces {

/// Throws `bad_request`.
std::vector<MountedVolume> checked_mounts(const std::vector<protocol::VolumeMount>& wanted);
/// The disks that they need, of each kind.
VolumeDisks disks_for(const std::vector<MountedVolume>& mounts);

class VolumeMounts {
 public:
  /// `remembered` are the mounts in the memory that the machine starts from. Throws `unsupported`.
  VolumeMounts(std::vector<Volumes::Taken> taken, std::vector<MountedVolume> remembered, const machine::Origin& origin);

  std::vector<MountedVolume> mounts() const;
  std::vector<VolumeUse> uses() const;
  /// For `Runtime::volumes`.
  std::vector<vmm::VolumeFile> files_at_launch() const;
  bool writes_from_launch() const;
  /// Once just before the launch, and once just before `mount`.
  io::Task<> begin_writing(Volumes& volumes, bool at_launch) const;
  /// As soon as it has been launched.
  void note_machine(const std::shared_ptr<machine::Machine>& machine) const;

  /// Then `mount` must come before the guest's processes go on.
  bool replaces_mounts() const { return has_disks_ && !remembered_.empty(); }
  /// `user` owns the files.
  io::Task<> mount(io::Loop& loop, io::Workers& workers, std::shared_ptr<machine::Machine> machine,
                   std::string user) const;

 private:
  bool is_remembered(const MountedVolume& mount) const;
  vmm::VolumeFile file_of(const Volumes::Taken& one) const;
  void choose_disks(const VolumeDisks& disks);
  io::Task<> tell_guest(io::Loop& loop, machine::Machine& machine, const std::string& user, bool only_remembered) const;

  std::vector<Volumes::Taken> taken_;
  std::vector<MountedVolume> remembered_;
  bool has_disks_;
  bool swaps_disks_;
};

}  // namespace sandpool::workspaces
