// A guest's files: the root file system and kernel from Debian's packages, and the initramfs that holds the agent.
#pragma once

#include "config/config.h"
#include "images/cache.h"
#include "vmm/vmm.h"

namespace sandpool::images {

/// Builds the image on first use, which takes a minute or more and needs Debian's mirrors.
CacheEntry ensure_image(const Config& config, const TemplateConfig& settings, const BuildControl& control);
/// The packages may take `limit` bytes, to download and again to install.
CacheEntry ensure_image(const Config& config, const Cache& cache, const TemplateConfig& settings, uint64_t limit,
                        const BuildControl& control);

/// The initramfs is left for the caller to fill in.
vmm::MachineSpec spec_for(const CacheEntry& image, const TemplateConfig& settings);

void write_initramfs(const std::string& path, const CacheEntry& image, std::string_view agent);

}  // namespace sandpool::images
