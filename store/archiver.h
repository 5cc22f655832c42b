// Exports and imports that are under way, each on a thread of its own.
#pragma once

#include "config/quotas.h"
#include "jail/jail.h"
#include "store/async_store.h"

namespace sandpool::store {

class Archiver {
 public:
  /// One owner may have half of them. Any more are refused.
  static constexpr size_t kAtOnce = 8;

  Archiver(io::Loop& loop, AsyncStore& store, const jail::Jail& jail)
      : store_(store), jail_(jail), workers_(loop, kAtOnce) {}

  // Both take a socket, which is closed when they end.
  io::Task<> write(Record checkpoint, Fd to);
  /// Its files are in the store, but it is not yet an entry there.
  io::Task<Entry> read(Owner caller, Fd from);

 private:
  AsyncStore& store_;
  const jail::Jail& jail_;
  WorkLimit limit_{kAtOnce, "exports and imports"};
  io::Workers workers_;
};

}  // namespace sandpool::store
