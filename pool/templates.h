// Turns a template's settings into a snapshot that is ready to clone: from the cache, or by booting it once.
#pragma once

#include "pool/cache.h"
#include "pool/store/store.h"
#include "vmm/machine.h"

namespace sandpool::pool {

/// What a machine's unchanged memory is, so that a checkpoint need hold only the rest.
struct Origin {
  std::shared_ptr<const vmm::Backend> backend;
  /// One in the store, or else a configured template that its first checkpoint will copy there.
  store::Pin manifest;
  store::Seed seed;
  /// For one from the store: the memory that its machines share.
  uint64_t shared_bytes = 0;
};

struct Template {
  std::shared_ptr<const vmm::Snapshot> snapshot;
  std::shared_ptr<const Origin> origin;
  std::shared_ptr<const std::pair<CacheEntry, CacheEntry>> cached;  ///< Its image and snapshot, if it is configured.
};

// These block, and run a loop of their own: never call them on the daemon's.
Template prepare_template(const Config& config, const TemplateConfig& settings,
                          const std::shared_ptr<const vmm::Backend>& backend, const BuildControl& control);
/// Boots the blueprint's disk as it is, and saves the machine's parts in `folder`. `machine_folder` must not exist.
void boot_disk(const vmm::Backend& backend, const vmm::Blueprint& blueprint, const std::string& machine_folder,
               const std::string& folder, const BuildControl& control);

}  // namespace sandpool::pool
