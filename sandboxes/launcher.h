// Starts sandboxes from saved state. Room comes first, so that callers who wait hold no unpacked memory.
#pragma once

#include "io/semaphore.h"
#include "machine/loader.h"
#include "pool/pool.h"

namespace sandpool::pool {

class Starter {
 public:
  /// A machine that is slow to start holds others up no longer than this.
  static constexpr Millis kLongestTurn{2000};

  Starter(io::Loop& loop, Pool& pool) : loop_(loop), pool_(pool), turns_(loop, pool.parallel_starts()) {}

  /// For all machines at once, as two callers who each held a part could wait for each other. The entry decides their
  /// charge. `Pool::cancel` of the waiter ends the wait.
  io::Future<std::vector<Pool::Grant>> rooms(WaiterId waiter, const store::Entry& entry, std::optional<Millis> wait,
                                             Rooms rooms = {});
  /// `stored` is the title of the entry, for errors. What a fork makes has none, nor a disk that could be booted.
  io::Future<Pool::Grant> start(Pool::Grant room, std::string id, std::shared_ptr<const TemplateConfig> settings,
                                Template from, std::optional<std::string> stored, Memory memory = Memory::copied);

 private:
  io::Loop& loop_;
  Pool& pool_;
  io::Gate turns_;
};

}  // namespace sandpool::pool
