// Turns a template's settings into a snapshot that is ready to clone: from the cache, or by booting it once.
#pragma once

#include "pool/cache.h"
#include "vmm/machine.h"

namespace sandpool::pool {

struct Template {
  CacheEntry image;
  CacheEntry saved;
  std::shared_ptr<const vmm::Snapshot> snapshot;
};

/// Blocks, and runs a loop of its own: never call it on the daemon's.
Template prepare_template(const std::string& cache_dir, const TemplateConfig& settings, const vmm::Backend& backend,
                          const BuildControl& control);

}  // namespace sandpool::pool
