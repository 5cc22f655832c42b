// The kernel's modules that only some sandboxes need, such as those for containers. Each is loaded at its first use.
#pragma once

#include <string>

#include "core/fd.h"

namespace sandpool::guest {

/// The kernel runs the agent's program under this name when it lacks a module.
inline constexpr const char* kModuleLoader = "/run/sandpool/modprobe";
/// In the initramfs.
inline constexpr const char* kSpareModules = "/spare-modules";

/// After the change of root. `folder` is `kSpareModules`. Throws Failure.
void offer_modules(const Fd& folder);
/// Loads all that have this name or alias, and what they need. Returns the exit code.
int load_module(const std::string& name);

}  // namespace sandpool::guest
