// What the ops on saved machines work with.
#pragma once

#include "machine/saver.h"
#include "protocol/checkpoints.h"
#include "sandboxes/launcher.h"

namespace sandpool::sandboxes {

struct Means {
  io::Loop& loop;
  const Config& config;
  pool::Pool& pool;
  Leases& leases;
  store::AsyncStore& shelf;
  machine::Loader& loader;
  machine::Saver& capturer;
  Launcher& starter;

  /// Gives the lease a machine that has started. Its saved state goes first, so that a crash cannot bring back its
  /// past.
  io::Future<> take_over(Owner owner, std::string id, pool::Pool::Grant grant, Error why) const {
    if (leases.find(owner, id).saved) co_await shelf.erase(id);
    Lease& lease = leases.find(owner, id);
    lease.saved = false;
    try {
      leases.attach(lease, std::move(grant), why);
    } catch (const Failure&) {
      if (lease.slot == 0) leases.end(id, "was lost just after it woke");
      throw;
    }
    co_return kOk;
  }
};

}  // namespace sandpool::sandboxes
