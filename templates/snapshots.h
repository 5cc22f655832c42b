// Turns a template's settings into a snapshot that is ready to clone: from the cache, or by booting it once.
#pragma once

#include "images/cache.h"
#include "machine/origin.h"

namespace sandpool::templates {

struct CachedSnapshot {
  images::CacheEntry entry;
  vmm::MachineSpec spec;
  store::BaseSnapshot base;
};

// These block, and run a loop of their own: never call them on the daemon's.
/// The kernel is that of `image`, and the file system is the root.erofs of `root`.
CachedSnapshot save_template(const images::Cache& cache, const images::CacheEntry& image,
                             const images::CacheEntry& root, const TemplateConfig& settings,
                             const vmm::Backend& backend, const images::BuildControl& control);
/// Starts and primes one sandbox, so that a version that cannot serve never replaces one that can.
void try_template(const machine::LoadedSnapshot& built, const TemplateConfig& settings, Millis limit, bool may_fail,
                  const std::string& machine_folder, const images::BuildControl& control);
machine::LoadedSnapshot prepare_template(const Config& config, const TemplateConfig& settings,
                                         const std::shared_ptr<const vmm::Backend>& backend,
                                         const images::BuildControl& control);

}  // namespace sandpool::templates
