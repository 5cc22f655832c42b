// All that this kernel's Landlock can refuse.
#pragma once

#include <linux/landlock.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/error.h"

namespace sandpool::jail {

/// The kernel's `landlock_ruleset_attr`, of which Debian 12's headers know only the first field.
struct LandlockRights {
  uint64_t files;
  uint64_t network;
  uint64_t scopes;
};

inline LandlockRights all_landlock_rights() {
  constexpr uint64_t kBindAndConnectTcp = 3;
  constexpr uint64_t kAbstractSocketsAndSignals = 3;
  const long version =
      check(syscall(SYS_landlock_create_ruleset, nullptr, 0, LANDLOCK_CREATE_RULESET_VERSION), "cannot use Landlock");
  const int rights = version >= 5 ? 16 : version >= 3 ? 15 : version == 2 ? 14 : 13;
  return {(uint64_t{1} << rights) - 1, version >= 4 ? kBindAndConnectTcp : 0,
          version >= 6 ? kAbstractSocketsAndSignals : 0};
}

}  // namespace sandpool::jail
