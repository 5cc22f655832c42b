// The supervisor's loop: it serves one daemon at a time, and waits for the next.
#pragma once

#include "core/fd.h"

namespace sandpool::supervisor {

/// Returns when it has nothing left to keep, or no daemon has come in time. It notes in `cgroups`, each on a line, how
/// the paths start that the janitor is to remove.
void serve(const Fd& cgroups);

}  // namespace sandpool::supervisor
