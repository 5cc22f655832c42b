// Ends the largest process when memory has run out and the kernel will not.
//
// Linux counts dropping a program's own code as progress, so a command at the limit can reread it for ever. A guest
// without a kernel of its own has no limit to reach at all.
#pragma once

#include "guest/commands/cgroups.h"
#include "guest/events.h"

namespace sandpool::guest {

class MemoryGuard {
 public:
  MemoryGuard(const Platform& platform, Cgroups& cgroups);

  void on_command_started();

 private:
  void on_limit_reached();
  void check_cache();
  void check_total();

  uint64_t limit_;
  Cgroups& cgroups_;
  std::optional<Poll> limit_events_;
  Fd figures_;
  bool checking_ = false;
  Timer timer_;
};

}  // namespace sandpool::guest
