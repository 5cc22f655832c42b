// Turns a template's settings into a snapshot that is ready to clone: from the cache, or by booting it once.
#pragma once

#include "images/cache.h"
#include "store/store.h"
#include "vmm/vmm.h"

namespace sandpool::templates {

/// What a machine's unchanged memory is, so that a checkpoint need hold only the rest.
struct Origin {
  std::shared_ptr<const vmm::Backend> backend;
  /// One in the store, or else a configured template that its first checkpoint will copy there.
  store::Pin manifest;
  store::BaseSnapshot seed;
  /// For one from the store: the memory that its machines share.
  uint64_t shared_bytes = 0;

  const store::Hardware& hardware() const { return manifest ? manifest->hardware : seed.hardware; }
};

struct LoadedSnapshot {
  std::shared_ptr<const vmm::Snapshot> snapshot;
  std::shared_ptr<const Origin> origin;
  std::shared_ptr<const std::pair<images::CacheEntry, images::CacheEntry>>
      cached;  ///< Its image and snapshot, if it is configured.
};

struct Saved {
  images::CacheEntry entry;
  vmm::MachineSpec spec;
  store::BaseSnapshot seed;
};

// These block, and run a loop of their own: never call them on the daemon's.
/// The kernel is that of `image`, and the file system is the root.erofs of `root`.
Saved save_template(const images::Cache& cache, const images::CacheEntry& image, const images::CacheEntry& root,
                    const TemplateConfig& settings, const vmm::Backend& backend, const images::BuildControl& control);
/// Starts and primes one sandbox, so that a version that cannot serve never replaces one that can.
void try_template(const LoadedSnapshot& built, const TemplateConfig& settings, Millis limit, bool lenient,
                  const std::string& machine_folder, const images::BuildControl& control);
LoadedSnapshot prepare_template(const Config& config, const TemplateConfig& settings,
                                const std::shared_ptr<const vmm::Backend>& backend,
                                const images::BuildControl& control);
/// Boots the spec's disk as it is, and saves the machine's parts in `folder`. `machine_folder` must not exist.
void boot_disk(const vmm::Backend& backend, const vmm::MachineSpec& spec, const std::string& machine_folder,
               const std::string& folder, const images::BuildControl& control);

}  // namespace sandpool::templates
