// The part of the pool's state machine that decides which waiting callers there is memory for.
#include <algorithm>

#include "core/text.h"
#include "pool/state.h"

namespace sandpool::pool {

uint64_t PoolState::free_memory() const {
  return memory_limit_ - std::min(memory_limit_, memory_charged_ + memory_uncharged_);
}

void PoolState::charge(SlotId slot, uint64_t memory) {
  slots_.at(slot).charge = memory;
  memory_charged_ += memory;
}

uint64_t PoolState::memory_needed(const Waiter& waiter) const {
  if (!waiter.placement) return pools_[waiter.pool].charge;
  const uint64_t all = waiter.placement->count * waiter.placement->charge;
  return all - std::min(all, charge_of(waiter.placement->replaces));
}

uint64_t PoolState::least_limit_for(const Waiter& waiter) const {
  if (!waiter.placement) return pools_[waiter.pool].charge;
  return waiter.placement->count * waiter.placement->charge + charge_of(waiter.placement->beside);
}

/// A caller who must wait for its template's `max` anyway holds no memory back from other templates. A template's
/// callers keep the order in which they get machines, or the first could wait for memory that the second cannot use.
std::vector<WaiterId> PoolState::callers_within_max() const {
  std::vector<std::pair<WaiterId, WaiterId>> callers;  // the newest id up to each caller, and its own
  for (const Pool& pool : pools_) {
    const PoolCounts& counts = pool.counts;
    int64_t room = int64_t{counts.sizes.max} - counts.in(Phase::leased)-counts.in(Phase::restoring);
    auto next = pool.queue.begin();
    WaiterId latest = 0;
    const auto add = [&](WaiterId id) { callers.emplace_back(latest = std::max(latest, id), id); };
    const auto add_queue_before = [&](QueuePosition place) {
      for (; next != pool.queue.end() && *next < place && room > 0; --room) add(next++->waiter);
    };
    for (const QueuePosition place : pool.placements) {
      add_queue_before(place);
      const Waiter& waiter = waiters_.at(place.waiter);
      if (replaces_in_its_pool(waiter) || (room -= waiter.placement->count) >= 0) add(place.waiter);
    }
    add_queue_before({UINT64_MAX, 0});
  }
  std::ranges::stable_sort(callers, {}, &std::pair<WaiterId, WaiterId>::first);
  std::vector<WaiterId> ids(callers.size());
  std::ranges::transform(callers, ids.begin(), &std::pair<WaiterId, WaiterId>::second);
  return ids;
}

// Nobody who needs memory passes one who waits for it, or a large request would never be served.
void PoolState::admit_callers() {
  for (Pool& pool : pools_) {
    pool.admitted = 0;
    for (const QueuePosition place : pool.placements) waiters_.at(place.waiter).admitted = false;
  }
  memory_promised_ = 0;
  short_of_memory_ = false;
  for (const WaiterId id : callers_within_max()) {
    Waiter& waiter = waiters_.at(id);
    const uint64_t needed = memory_needed(waiter);
    if (needed > 0 && least_limit_for(waiter) > memory_limit_) {
      refuse(id,
             {Code::too_large, cat("this needs ", format_size(least_limit_for(waiter)),
                                   " of memory for its sandboxes to grow into, and limits.memory is ",
                                   format_size(memory_limit_), "; raise that, or ask for fewer or smaller sandboxes")});
    } else if (needed > 0 && (short_of_memory_ || memory_promised_ + needed > free_memory())) {
      short_of_memory_ = true;
    } else {
      memory_promised_ += needed;
      waiter.placement ? void(waiter.admitted = true) : void(++pools_[waiter.pool].admitted);
    }
  }
}

}  // namespace sandpool::pool
