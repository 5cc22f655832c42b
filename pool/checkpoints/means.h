// What the ops on saved machines work with.
#pragma once

#include "core/text.h"
#include "pool/checkpoints/capturer.h"
#include "pool/checkpoints/loader.h"
#include "protocol/checkpoints.h"

namespace sandpool::pool {

struct Means {
  io::Loop& loop;
  const Config& config;
  Pool& pool;
  Leases& leases;
  Shelf& shelf;
  Loader& loader;
  Capturer& capturer;

  /// Starts a sandbox from an entry that has been loaded. Errors name the entry.
  io::Future<Pool::Grant> place(WaiterId waiter, Pool::Placement placement, std::string title) const {
    const io::Promise<Pool::Grant> placed(loop);
    pool.place(waiter, std::move(placement), placed.callback());
    try {
      co_return co_await placed.future();
    } catch (const Failure& failure) {
      if (failure.error().code != Code::sandbox_lost) throw;
      throw Failure(Code::unavailable,
                    cat(title, " did not start: ", failure.what(), "; try again, or set `from_disk`"));
    }
  }
};

}  // namespace sandpool::pool
