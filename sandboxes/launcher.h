// Starts sandboxes from saved state. Room comes first, so that callers who wait hold no unpacked memory.
#pragma once

#include "io/semaphore.h"
#include "machine/loader.h"
#include "pool/pool.h"

namespace sandpool::sandboxes {

class Launcher {
 public:
  /// A machine that is slow to start holds others up no longer than this.
  static constexpr Millis kLongestTurn{2000};

  Launcher(io::Loop& loop, pool::Pool& pool) : loop_(loop), pool_(pool), turns_(loop, pool.parallel_starts()) {}

  /// For all machines at once, as two callers who each held a part could wait for each other. The entry decides their
  /// charge. `Pool::cancel` of the waiter ends the wait.
  io::Future<std::vector<pool::Pool::Grant>> rooms(pool::WaiterId waiter, const store::Entry& entry,
                                                   std::optional<Millis> wait, pool::Placement rooms = {});
  /// `stored` is the title of the entry, for errors. What a fork makes has none, nor a disk that could be booted.
  io::Future<pool::Pool::Grant> start(pool::Pool::Grant room, std::string id,
                                      std::shared_ptr<const TemplateConfig> settings, templates::LoadedSnapshot from,
                                      std::optional<std::string> stored,
                                      machine::Memory memory = machine::Memory::copied);

 private:
  io::Loop& loop_;
  pool::Pool& pool_;
  io::Gate turns_;
};

}  // namespace sandpool::sandboxes
