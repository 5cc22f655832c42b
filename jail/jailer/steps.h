// The steps that confine the calling process. Each throws Failure.
#pragma once

#include "core/fd.h"
#include "jail/spec.h"

namespace sandpool::jail {

/// Replaces the root with one that holds only what the spec names, and a stand-in for the current folder at its own
/// path. The files and links of the real folder appear there, and the files become `owner`'s if there is one.
/// A work folder is instead the real one, at a fixed path.
void enter_own_root(const Spec& spec, std::optional<uid_t> owner);
/// Gives a jailed process, which is in its root folder, an empty one instead. `own_users` is whether its mounts belong
/// to its user namespace.
void empty_root_of(pid_t process, bool own_users);

/// Landlock's rules for the spec, the current folder, and the descriptors below `passed`.
Fd make_ruleset(const Spec& spec, int passed);
void enforce(const Fd& ruleset);

/// Before the split, for a program that makes processes: those that lose their parent come to this process.
void prepare_to_keep();
/// After it, in the new process.
void leave_keeper();
/// After it, in the old one. Waits for `first` to end or for SIGTERM, ends every descendant, and exits as `first` did.
[[noreturn]] void keep(pid_t first);

}  // namespace sandpool::jail
