// Where a workspace's layers are. Both lie on the scratch disk, or are mounted there.
#pragma once

namespace sandpool::guest::workspace {

inline constexpr const char* kLayers = "/run/sandpool/workspace";
/// As it was given.
inline constexpr const char* kBase = "/run/sandpool/workspace/base";
/// The overlay's own record of what has changed.
inline constexpr const char* kUpper = "/run/sandpool/workspace/upper";

}  // namespace sandpool::guest::workspace
