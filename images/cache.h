// Folders that are built once, named by a hash of their inputs, and shared between daemons. All of this blocks.
#pragma once

#include <functional>
#include <memory>
#include <stop_token>

#include "core/fd.h"

struct sha256_ctx;

namespace sandpool::images {

/// How a long build is watched and interrupted from another thread.
struct BuildControl {
  std::stop_token stop;
  std::function<void(std::string_view step)> progress = [](std::string_view /*step*/) {};
};

/// A finished entry, which nothing removes while this object lives.
struct CacheEntry {
  std::string folder;
  /// Differs between two builds, even from the same inputs.
  std::string build_id;
  Fd lock;
};

struct Cache {
  std::string root;
  /// Entries are shared only within a scope.
  std::string scope;
  /// What is kept of the entries that nobody holds.
  size_t spare_entries = 8;
  uint64_t spare_bytes = UINT64_MAX;
  /// Each entry that is asked for is built again.
  bool fresh = false;
};

/// SHA-256, as an image's author chooses some of what is hashed.
class Digester {
 public:
  Digester();
  void add(std::string_view bytes);
  /// Its first 128 bits, in hex.
  std::string finish();

 private:
  std::shared_ptr<sha256_ctx> state_;
};

std::string digest(std::string_view bytes);
std::string digest_of(const Fd& file);

/// Removes what interrupted builds left, and all but the most recently used of the entries that nobody holds.
void tidy(const Cache& cache);

/// Returns the entry for `inputs`, first calling `build` with an empty folder if it is missing or damaged.
/// An entry appears whole or not at all. A build tidies first.
CacheEntry cached(const Cache& cache, std::string_view inputs, const BuildControl& control,
                  const std::function<void(const std::string& folder)>& build);

}  // namespace sandpool::images
