// Folders that are built once, named by a hash of their inputs, and shared between daemons. All of this blocks.
#pragma once

#include <atomic>
#include <functional>

#include "core/fd.h"

namespace sandpool::pool {

/// How a long build is watched and interrupted from another thread.
struct BuildControl {
  const std::atomic<bool>& cancelled;
  std::function<void(std::string_view step)> progress;
};

/// A finished entry, which nothing removes while this object lives.
struct CacheEntry {
  std::string folder;
  /// Differs between two builds, even from the same inputs.
  std::string build_id;
  Fd lock;
};

/// 128 bits in hex. It guards against accidents, not against forgery: the cache is private to its user.
std::string digest(std::string_view bytes);

/// Returns the entry under `root` for `inputs`, first calling `build` with an empty folder if it is missing or damaged.
/// An entry appears whole or not at all. A build also removes old entries that are not in use.
CacheEntry cached(const std::string& root, std::string_view inputs, const BuildControl& control,
                  const std::function<void(const std::string& folder)>& build);

}  // namespace sandpool::pool
