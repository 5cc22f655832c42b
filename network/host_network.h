// What all sandboxes' gateways share: the operator's limits, the host's resolver, and threads.
#pragma once

#include "config/config.h"
#include "io/semaphore.h"
#include "network/helper.h"

namespace sandpool::network {

class HostNetwork {
 public:
  /// One owner may have half of them.
  static constexpr size_t kLookupsAtOnce = 32;
  /// A guest's resolver has given up by then.
  static constexpr Millis kLongestQueueing{5000};

  /// `ceiling` is read anew for each decision.
  HostNetwork(io::Loop& loop, const jail::Jail& jail, const NetworkCeiling& ceiling)
      : loop_(loop), jail_(jail), ceiling_(ceiling), turns_(loop, kLookupsAtOnce) {}

  io::Loop& loop() const { return loop_; }
  const NetworkCeiling& ceiling() const { return ceiling_; }

  /// Its process ends in the background, once it is let go.
  io::Future<std::shared_ptr<Helper>> start_helper();
  /// Empty if there is no such name, or if `wanted` expires before its turn. Throws if the resolver has no answer,
  /// or its turn comes too late. That follows its sandbox's `own_turn`.
  io::Future<std::vector<Address>> resolve(Owner owner, std::string name, io::Future<io::Gate::Permit> own_turn,
                                           std::weak_ptr<void> wanted);
  /// It may be destroyed only then.
  bool idle() const { return busy_.use_count() == 1; }

 private:
  io::Loop& loop_;
  const jail::Jail& jail_;
  const NetworkCeiling& ceiling_;
  io::SharedGate<Owner> turns_;
  std::shared_ptr<void> busy_ = std::make_shared<char>();
  // Each starts with its first use.
  std::optional<io::Workers> launcher_;
  std::optional<io::Workers> resolvers_;
};

}  // namespace sandpool::network
