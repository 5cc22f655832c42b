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
  /// For all commands together. Throws `bad_request` if they hold more already.
  void set_limit(uint64_t bytes);

 private:
  void on_limit_reached();
  void withhold_the_rest();
  uint64_t anonymous_bytes() const;
  void check_cache();
  void check_total();

  uint64_t limit_;
  Cgroups& cgroups_;
  std::optional<Poll> limit_events_;
  Fd figures_;
  bool checking_ = false;
  uint64_t whole_limit_ = 0;  ///< Before any `set_limit`.
  bool has_rest_to_withhold_ = false;
  Timer timer_;
};

}  // namespace sandpool::guest
