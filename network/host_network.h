// What all guests' networks share: the operator's limits, the host's resolver, and threads.
#pragma once

#include "config/config.h"
#include "io/gate.h"
#include "io/semaphore.h"
#include "io/workers.h"
#include "network/helper.h"

namespace sandpool::network {

/// In bytes of Ethernet frames, as guests see it.
struct Traffic {
  uint64_t sent = 0;
  uint64_t received = 0;
};

class HostNetwork {
 public:
  /// One owner may have half of them.
  static constexpr size_t kLookupsAtOnce = 32;
  /// A guest's resolver has given up by then.
  static constexpr Millis kLongestQueueing{5000};

  /// `ceiling` is read anew for each decision.
  HostNetwork(io::Loop& loop, const jail::Jail& jail, const NetworkCeiling& ceiling)
      : loop_(loop), jail_(jail), ceiling_(ceiling), lookups_(loop, kLookupsAtOnce), tasks_(loop) {}

  io::Loop& loop() const { return loop_; }
  const NetworkCeiling& ceiling() const { return ceiling_; }
  /// Of all guests.
  Traffic& traffic() { return traffic_; }

  /// Its process ends in the background, once it is let go.
  io::Task<std::shared_ptr<Helper>> start_helper(HelperSupervision supervision);
  io::Task<std::shared_ptr<Proxy>> start_proxy(HelperSupervision supervision, const Fd& their_control);
  /// Likewise for a Helper or a Proxy. Blocks.
  template <class Kind>
  std::shared_ptr<Kind> take_over(supervisor::Supervisor& supervisor, const supervisor::Survivor& survivor) {
    return {new Kind(supervisor, survivor), disposer()};
  }
  /// Empty if there is no such name. Throws if the resolver has no answer, or its turn comes too long after `asked`.
  io::Task<std::vector<Address>> resolve(Owner owner, std::string name, TimePoint asked);

  io::Task<> close() { return tasks_.close({Code::shutting_down, "the daemon is shutting down"}); }

 private:
  std::function<void(HelperProcess*)> disposer();

  io::Loop& loop_;
  const jail::Jail& jail_;
  const NetworkCeiling& ceiling_;
  Traffic traffic_;
  io::FairSemaphore<Owner> lookups_;
  io::Gate tasks_;
  // Each starts with its first use.
  std::optional<io::Workers> worker_;
  std::optional<io::Workers> resolvers_;
};

}  // namespace sandpool::network
