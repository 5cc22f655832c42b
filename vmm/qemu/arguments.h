// QEMU's command line. Files reach it as descriptors or fixed names, so no user's text is ever part of an option.
#pragma once

#include "vmm/vmm.h"

namespace sandpool::vmm::qemu {

struct Setup {
  std::string binary;
  bool kvm = false;
  uint64_t disk_rate = 0;  ///< 0 means no limit, on either.
  uint64_t disk_ops = 0;
  std::string release = "7.2";

  /// Later versions refuse a plain file's descriptor for a migration, and earlier ones take nothing else.
  bool migrates_by_path() const { return !is_older(release, "8.2"); }
  /// Its emulation of cmpxchg8b and cmpxchg16b corrupts the guest's flags, unless `kFlagsLibrary` is loaded.
  bool corrupts_flags() const { return !kvm && is_older(release, "8.0"); }
};

inline constexpr std::string_view kFlagsLibrary = "sandpool-qemu-flags.so";
inline constexpr std::string_view kForkLibrary = "sandpool-qemu-fork.so";
/// In a machine's folder.
inline constexpr std::string_view kChannelSocket = "channel";

/// Descriptor numbers in QEMU.
inline constexpr int kQmpFd = 3;
inline constexpr int kChannelFd = 4;
inline constexpr int kLaneFd = 5;
inline constexpr int kMemoryFd = 6;
inline constexpr int kRootFd = 7;
inline constexpr int kStateFd = 8;      ///< A clone's.
inline constexpr int kKernelFd = 8;     ///< A booting machine's.
inline constexpr int kInitramfsFd = 9;  ///< Likewise.
inline constexpr int kFlagsLibraryFd = 10;
inline constexpr int kForkLibraryFd = 12;  ///< A fork server's, as is the one before.

std::vector<std::string> boot_arguments(const Setup& setup, const MachineSpec& spec, uint64_t tsc_khz);
/// Stored checkpoints are restored with these too. A change that the guest can see needs a new `Traits::layout`.
std::vector<std::string> restore_arguments(const Setup& setup, const MachineSpec& spec,
                                           const std::vector<VolumeFile>& volumes = {});

}  // namespace sandpool::vmm::qemu
