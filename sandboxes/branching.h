// Taking checkpoints, and starting sandboxes from them and from each other.
#pragma once

#include "sandboxes/means.h"

namespace sandpool::sandboxes {

class Branching {
 public:
  struct Taken {
    store::Record record;
    std::chrono::microseconds pause{0};
  };

  explicit Branching(const Means& means) : means_(means) {}

  io::Future<Taken> checkpoint(Owner owner, protocol::InSandbox<protocol::TakeCheckpoint> request);
  /// If it fails, the sandbox is as it was. Gives its isolation.
  io::Future<std::string> restore(Owner owner, protocol::InSandbox<protocol::Restore> request);
  /// All of the copies, or none.
  io::Future<protocol::Forked> fork(Owner owner, protocol::InSandbox<protocol::Fork> request);
  /// For an `acquire` that names a checkpoint. Throws `not_found`.
  Leases::Supply supply(const Owner& owner, const protocol::LeaseTerms& terms);
  io::Future<> remove(const Owner& owner, const std::string& checkpoint);

 private:
  /// The caller has its turn.
  io::Future<machine::Saver::Captured> state_of(const Lease& lease);
  io::Future<pool::Pool::Grant> start_new(pool::WaiterId waiter, store::Record record, protocol::LeaseTerms terms);

  const Means& means_;
};

}  // namespace sandpool::sandboxes
