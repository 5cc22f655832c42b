// The steps that confine the calling process. Each throws Failure.
#pragma once

#include "core/fd.h"
#include "vmm/jail/plan.h"

namespace sandpool::vmm::jail {

/// Replaces the root with one that holds only what the plan names, and a stand-in for the current folder at its own
/// path. The files and links of the real folder appear there, and the files become `owner`'s if there is one.
void enter_own_root(const Plan& plan, std::optional<uid_t> owner);

/// Landlock's rules for the plan, the current folder, and the descriptors below `passed`.
Fd make_ruleset(const Plan& plan, int passed);
void enforce(const Fd& ruleset);

}  // namespace sandpool::vmm::jail
