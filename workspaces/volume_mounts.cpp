#include "workspaces/volume_mounts.h"

#include <unistd.h>

#include <filesystem>

#include "core/paths.h"
#include "core/text.h"
#include "workspaces/delivery.h"

namespace sandpool::workspaces {
namespace {

constexpr size_t kLongestMountPath = 1024;

}  // namespace

std::vector<MountedVolume> checked_mounts(const std::vector<protocol::VolumeMount>& wanted) {
  std::vector<MountedVolume> mounts;
  for (const protocol::VolumeMount& one : wanted) {
    const std::string path = parent_path(std::filesystem::path(one.path + "/name").lexically_normal().string());
    const auto refuse = [&](std::string_view why) {
      throw Failure(Code::bad_request, cat("volume ", quote(one.volume), " cannot be at ", quote(one.path), "; ", why));
    };
    if (!one.path.starts_with('/') || path == "/" || path.size() > kLongestMountPath)
      refuse(cat("give a folder's absolute path, of up to ", kLongestMountPath, " bytes"));
    for (const std::string_view own : protocol::guest::kMadeAtBoot) {
      if (is_within(path, own) || is_within(own, path)) refuse(cat("the sandbox needs its own ", own));
    }
    for (const MountedVolume& other : mounts) {
      if (other.volume == one.volume || is_within(path, other.path) || is_within(other.path, path))
        refuse("give each volume once, and put none inside another");
    }
    mounts.push_back({one.volume, path, one.read_only});
    if (!disks_for(mounts).fits_in(kMostVolumeDisks)) {
      refuse(cat("a sandbox has at most ", kMostVolumeDisks.read_only, " read-only volumes, and ",
                 kMostVolumeDisks.writable, " that it can write to"));
    }
  }
  return mounts;
}

VolumeDisks disks_for(const std::vector<MountedVolume>& mounts) {
  const uint64_t read_only = std::ranges::count(mounts, true, &MountedVolume::read_only);
  return {read_only, mounts.size() - read_only};
}

VolumeMounts::VolumeMounts(std::vector<Volumes::Taken> taken, std::vector<MountedVolume> remembered,
                           const machine::Origin& origin)
    : taken_(std::move(taken)),
      remembered_(std::move(remembered)),
      has_disks_(origin.backend->has_own_kernel()),
      swaps_disks_(origin.backend->swaps_disks()) {
  choose_disks(has_disks_ ? origin.hardware().volume_disks : kMostVolumeDisks);
  for (const Volumes::Taken& one : taken_) {
    const MountedVolume& mount = one.mount;
    if (!has_disks_ && !is_remembered(mount) && access(one.folder.archive().c_str(), F_OK) != 0) {
      throw Failure(Code::unsupported, cat("gVisor cannot read volume ", mount.volume,
                                           ", as that was made or written to without it; use a template on QEMU, "
                                           "Firecracker or Cloud Hypervisor"));
    }
    const bool had_disk = std::ranges::count(remembered_, mount.disk, &MountedVolume::disk) > 0;
    if (!swaps_disks_ && !mount.read_only && had_disk && !is_remembered(mount)) {
      throw Failure(Code::unsupported, cat(origin.backend->name(), " cannot give volume ", mount.volume,
                                           " to memory that was saved with a writable volume; use `from_disk` "
                                           "(--from-disk), or a template on QEMU or Firecracker"));
    }
  }
}

// A mount that is remembered keeps its disk.
void VolumeMounts::choose_disks(const VolumeDisks& disks) {
  if (!disks_for(mounts()).fits_in(disks)) {
    throw Failure(Code::unsupported,
                  cat("it was saved with disks for ", disks.read_only, " read-only volumes and ", disks.writable,
                      " writable; give no more than that, or start from a template that was built since"));
  }
  std::set<std::string> used;
  for (Volumes::Taken& one : taken_) one.mount.disk.clear();
  for (const bool only_remembered : {true, false}) {
    for (Volumes::Taken& one : taken_) {
      for (const vmm::VolumeDisk& disk : vmm::list_disks(disks)) {
        MountedVolume there = one.mount;
        there.disk = disk.name;
        const bool suits = disk.writable != there.read_only && (!only_remembered || is_remembered(there));
        if (one.mount.disk.empty() && suits && used.insert(disk.name).second) one.mount = there;
      }
    }
  }
}

bool VolumeMounts::is_remembered(const MountedVolume& mount) const {
  return !mount.stamp.empty() && std::ranges::count(remembered_, mount) > 0;
}

std::vector<MountedVolume> VolumeMounts::mounts() const {
  std::vector<MountedVolume> all;
  for (const Volumes::Taken& one : taken_) all.emplace_back(one.mount).stamp = one.next_stamp;
  return all;
}

std::vector<VolumeUse> VolumeMounts::uses() const {
  std::vector<VolumeUse> all;
  for (const Volumes::Taken& one : taken_) all.push_back(one.use);
  return all;
}

vmm::VolumeFile VolumeMounts::file_of(const Volumes::Taken& one) const {
  return {
      {one.mount.disk, !one.mount.read_only}, one.folder.image(), one.size, is_remembered(one.mount) || !swaps_disks_};
}

std::vector<vmm::VolumeFile> VolumeMounts::files_at_launch() const {
  std::vector<vmm::VolumeFile> files;
  for (const Volumes::Taken& one : taken_) {
    if (has_disks_) files.push_back(file_of(one));
  }
  return files;
}

bool VolumeMounts::writes_from_launch() const {
  return std::ranges::any_of(files_at_launch(),
                             [](const auto& file) { return file.disk.writable && file.is_there_at_launch; });
}

io::Task<> VolumeMounts::begin_writing(Volumes& volumes, bool at_launch) const {
  for (const Volumes::Taken& one : taken_) {
    if (!one.mount.read_only && file_of(one).is_there_at_launch == at_launch) co_await volumes.begin_writing(one);
  }
}

void VolumeMounts::note_machine(const std::shared_ptr<machine::Machine>& machine) const {
  for (const Volumes::Taken& one : taken_) Volumes::note_machine(one, *machine);
}

io::Task<> VolumeMounts::tell_guest(io::Loop& loop, machine::Machine& machine, const std::string& user,
                                    bool only_remembered) const {
  protocol::guest::SetVolumes request{.user = user};
  for (const Volumes::Taken& one : taken_) {
    const MountedVolume& mount = one.mount;
    if (!only_remembered || is_remembered(mount))
      request.volumes.push_back({mount.disk, mount.path, one.size, mount.read_only});
  }
  const io::Task<protocol::Value> told = machine.agent()->ask("set_volumes", protocol::to_map(request));
  co_await io::with_timeout(loop, told, kLongestDelivery, "it took more than " + format_duration(kLongestDelivery));
}

io::Task<> VolumeMounts::mount(io::Loop& loop, io::Workers& workers, std::shared_ptr<machine::Machine> machine,
                               std::string user) const {
  if (taken_.empty() && remembered_.empty()) co_return;
  try {
    if (!remembered_.empty()) co_await tell_guest(loop, *machine, user, true);
    for (const Volumes::Taken& one : taken_) {
      if (is_remembered(one.mount)) continue;
      const vmm::VolumeFile file = file_of(one);
      if (has_disks_ && !file.is_there_at_launch) co_await machine->insert_volume(workers, file);
      if (has_disks_) continue;
      const protocol::guest::UnpackVolume how{{user, true}, one.mount.disk};
      const io::Task<> unpacked = unpack_in_guest(loop, workers, machine->agent(), "unpack_volume",
                                                  protocol::to_map(how), one.folder.archive());
      co_await unpacked;
    }
    co_await tell_guest(loop, *machine, user, false);
  } catch (const Failure& failure) {
    throw Failure(failure.error().code, cat("the sandbox cannot take its volumes: ", failure.what()));
  }
  if (disks_for(mounts()).writable > 0) machine->set_writes_volume(true);
}

}  // namespace sandpool::workspaces
