// Turns a template's root and settings into a snapshot that is ready to clone, by booting it once.
// All of this blocks, and runs a loop of its own: never call it on the daemon's.
#pragma once

#include "images/cache.h"
#include "machine/origin.h"

namespace sandpool::templates {

// Each guest has the kernel of `debian`, and the file system in the file `root`.
/// All that a snapshot depends on, where `root_key` stands for its root.
std::string snapshot_inputs(const images::CacheEntry& debian, const std::string& root_key,
                            const TemplateConfig& settings, const vmm::Backend& backend);
void boot_and_save(const images::CacheEntry& debian, const std::string& root, const TemplateConfig& settings,
                   const vmm::Backend& backend, const std::string& folder, const images::BuildControl& control);
/// For a guest that has its initramfs already.
store::Parts boot_and_save(const vmm::Backend& backend, const vmm::MachineSpec& spec, const TemplateConfig& settings,
                           const std::string& folder, const images::BuildControl& control,
                           bool is_plain_debian = false);
/// What the first has left in `folder`, with no key.
store::BaseSnapshot open_snapshot(const images::CacheEntry& debian, const std::string& root,
                                  const TemplateConfig& settings, const vmm::Backend& backend,
                                  const std::string& folder);

/// Starts and primes one sandbox, so that a version that cannot serve never replaces one that can.
void try_template(const machine::LoadedSnapshot& built, const TemplateConfig& settings, Millis limit, bool may_fail,
                  const std::string& machine_folder, const images::BuildControl& control);

}  // namespace sandpool::templates
