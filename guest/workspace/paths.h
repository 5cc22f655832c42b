// Where a workspace's layers are. They lie on the scratch disk, or are mounted there.
#pragma once

#include <unistd.h>

namespace sandpool::guest::workspace {

inline constexpr const char* kLayers = "/run/sandpool/workspace";
/// As it was first given.
inline constexpr const char* kBase = "/run/sandpool/workspace/base";
/// The overlay's own record of what has changed.
inline constexpr const char* kUpper = "/run/sandpool/workspace/upper";
/// Where updates are made. The workspace's user can enter it, once it has been led there.
inline constexpr const char* kUpdates = "/run/sandpool/workspace/updates";
/// From the first update on, a second overlay on the base. It gets the updates, and none of the guest's own work.
inline constexpr const char* kGiven = "/run/sandpool/workspace/updates/given";
/// A workspace that is read-only can be written here.
inline constexpr const char* kWritable = "/run/sandpool/workspace/updates/writable";

inline bool was_updated() { return access(kGiven, F_OK) == 0; }
/// The files that the workspace was last given.
inline const char* last_given() { return was_updated() ? kGiven : kBase; }

}  // namespace sandpool::guest::workspace
