// The mounts that every guest has, whatever runs it. All of this throws Failure.
#pragma once

#include <sys/mount.h>

#include <cstdint>
#include <string>

#include "core/accounts.h"
#include "core/fd.h"

namespace sandpool::guest {

inline constexpr unsigned long kPlainMount = MS_NOSUID | MS_NODEV;

/// Makes `target` if it is missing.
void mount_at(const std::string& target, const char* type, unsigned long flags, const std::string& options = "",
              const std::string& source = "");
/// At `target`: the folder `image`, with all changes to it going into the folder `scratch`.
void mount_overlay(const std::string& target, const std::string& image, const std::string& scratch,
                   const std::string& options = "");
/// /dev/shm and /run, with a share of `memory` each. /run starts with what the root has there.
void mount_memory_folders(uint64_t memory);
/// The file that `mount_boot_id` shows as the kernel's boot id, which is the same in all clones.
inline constexpr const char* kBootIdFile = "/run/sandpool/boot_id";
void mount_boot_id();
/// A folder of the scratch disk that only the agent uses.
inline constexpr const char* kOwnScratch = "/run/sandpool/scratch";
/// After the change of root, once there is a /run: that, and the folder for a workspace's layers.
void mount_scratch_folders(const Fd& scratch);

bool has_container_engine();
/// An engine lays an overlay over each container, and the root, being one itself, cannot hold that.
void mount_container_storage(const Fd& scratch);

/// Mounts `folder` again, with root's files shown as that user's and the other way round.
void show_as(const User& user, const std::string& folder);

}  // namespace sandpool::guest
