// Turns a template's settings into a snapshot that is ready to clone: from the cache, or by booting it once.
#pragma once

#include "images/cache.h"
#include "store/store.h"
#include "vmm/vmm.h"

namespace sandpool::pool {

/// What a machine's unchanged memory is, so that a checkpoint need hold only the rest.
struct Origin {
  std::shared_ptr<const vmm::Backend> backend;
  /// One in the store, or else a configured template that its first checkpoint will copy there.
  store::Pin manifest;
  store::Seed seed;
  /// For one from the store: the memory that its machines share.
  uint64_t shared_bytes = 0;

  const store::Hardware& hardware() const { return manifest ? manifest->hardware : seed.hardware; }
};

struct Template {
  std::shared_ptr<const vmm::Snapshot> snapshot;
  std::shared_ptr<const Origin> origin;
  std::shared_ptr<const std::pair<CacheEntry, CacheEntry>> cached;  ///< Its image and snapshot, if it is configured.
};

struct Saved {
  CacheEntry entry;
  vmm::Blueprint blueprint;
  store::Seed seed;
};

// These block, and run a loop of their own: never call them on the daemon's.
/// The kernel is that of `image`, and the file system is the root.erofs of `root`.
Saved save_template(const Cache& cache, const CacheEntry& image, const CacheEntry& root, const TemplateConfig& settings,
                    const vmm::Backend& backend, const BuildControl& control);
/// Starts and primes one sandbox, so that a version that cannot serve never replaces one that can.
void try_template(const Template& built, const TemplateConfig& settings, Millis limit, bool lenient,
                  const std::string& machine_folder, const BuildControl& control);
Template prepare_template(const Config& config, const TemplateConfig& settings,
                          const std::shared_ptr<const vmm::Backend>& backend, const BuildControl& control);
/// Boots the blueprint's disk as it is, and saves the machine's parts in `folder`. `machine_folder` must not exist.
void boot_disk(const vmm::Backend& backend, const vmm::Blueprint& blueprint, const std::string& machine_folder,
               const std::string& folder, const BuildControl& control);

}  // namespace sandpool::pool
