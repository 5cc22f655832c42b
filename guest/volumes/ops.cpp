// Mounts volumes, lets go of those that are out of date, and writes them out before the machine ends.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <list>
#include <thread>

#include "core/paths.h"
#include "core/text.h"
#include "guest/boot/mapped_disk.h"
#include "guest/boot/mounts.h"
#include "guest/commands/cgroups.h"
#include "guest/ops.h"
#include "guest/proc.h"
#include "guest/users.h"
#include "guest/volumes/copies.h"

namespace sandpool::guest {
namespace {

using protocol::guest::Volume;

constexpr size_t kVolumeReadAhead = 2 * kMiB;
constexpr Millis kLongestResize{5000};
constexpr uint64_t kSector = 512;

struct Mounted {
  Volume volume;
  Fd root;  ///< A command may unmount or cover the path.
  std::optional<MappedDisk> disk;
};

std::list<Mounted>& mounted_volumes() {
  static std::list<Mounted> all;
  return all;
}

/// A VMM may tell of a disk's new size, and the kernel takes that up a moment later.
void await_size(const std::string& disk, uint64_t bytes) {
  const TimePoint deadline = Clock::now() + kLongestResize;
  while (leading_number(line_after(cat("/sys/block/", base_name(disk), "/size"), "")) * kSector < bytes &&
         Clock::now() < deadline)
    std::this_thread::sleep_for(Millis(1));
}

// Each mount has a device of its own, so processes that hold on to an old one do not keep the disk from a new one.
MappedDisk mount_disk(const Volume& volume, const User& user) {
  static uint64_t count = 0;
  const std::string real = find_disk(volume.disk, 0);
  await_size(real, volume.size);
  MappedDisk disk(cat("volume", ++count), real, !volume.read_only, volume.size);
  set_read_ahead(disk.path(), kVolumeReadAhead);
  mount_at(volume.path, "ext4", MS_NOATIME | (volume.read_only ? MS_RDONLY : 0),
           volume.read_only ? "noload,no_prefetch_block_bitmaps" : "noinit_itable,no_prefetch_block_bitmaps,discard",
           disk.path());
  // One that root has given to the user needs nothing more.
  struct stat top {};
  check(stat(volume.path.c_str(), &top), "cannot read", volume.path);
  if (top.st_uid != user.uid) show_as(user, volume.path);
  return disk;
}

void mount_copy(const Volume& volume) {
  mount_at(volume.path, "", MS_BIND, "", folder_of_copy(volume.disk));
  mount_at(volume.path, "", MS_BIND | MS_REMOUNT | MS_RDONLY);
}

void let_go(const Mounted& one) {
  if (one.disk) one.disk->cut();
  umount2(one.volume.path.c_str(), MNT_DETACH);
  if (!one.disk) std::filesystem::remove_all(folder_of_copy(one.volume.disk));
}

void set_volumes(const protocol::guest::SetVolumes& wanted, bool has_disks) {
  mounted_volumes().remove_if([&](const Mounted& one) {
    const bool goes = std::ranges::count(wanted.volumes, one.volume) == 0;
    if (goes) let_go(one);
    return goes;
  });
  for (const Volume& volume : wanted.volumes) {
    if (std::ranges::count(mounted_volumes(), volume, &Mounted::volume) > 0) continue;
    Mounted one{volume};
    has_disks ? void(one.disk = mount_disk(volume, find_user(wanted.user))) : mount_copy(volume);
    one.root = open_file(volume.path, O_RDONLY | O_DIRECTORY);
    mounted_volumes().push_back(std::move(one));
  }
}

}  // namespace

void add_volume_ops(Calls& calls, const Platform& platform) {
  calls.answer<protocol::guest::SetVolumes>("set_volumes", [platform](const protocol::guest::SetVolumes& wanted) {
    set_volumes(wanted, platform.own_kernel);
    return protocol::Empty{};
  });
  calls.answer<protocol::Empty>("flush_volumes", [](protocol::Empty none) {
    freeze_commands(true);
    for (const Mounted& one : mounted_volumes()) {
      if (!one.volume.read_only) check(syncfs(one.root.get()), "cannot write", one.volume.path);
    }
    return none;
  });
}

}  // namespace sandpool::guest
