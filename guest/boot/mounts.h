// The mounts that every guest has, whatever runs it. All of this throws Failure.
#pragma once

#include <sys/mount.h>

#include <cstdint>
#include <string>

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
/// Before the change of root: a folder in `scratch` for a workspace's layers.
Fd reserve_workspace(const std::string& scratch);
/// After it, once there is a /run.
void mount_workspace_layers(const Fd& reserved);

}  // namespace sandpool::guest
