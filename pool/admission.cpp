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

void PoolState::lower_charge(SlotId slot, uint64_t memory) {
  memory_charged_ -= slots_.at(slot).charge;
  charge(slot, std::min(memory, slots_.at(slot).charge));
}

uint64_t PoolState::memory_needed(const Waiter& waiter) const {
  if (!waiter.slot_request) return pools_[waiter.pool].charge;
  const uint64_t all = waiter.slot_request->count * waiter.slot_request->charge;
  return all - std::min(all, charge_of(waiter.slot_request->replaces));
}

uint64_t PoolState::least_limit_for(const Waiter& waiter) const {
  if (!waiter.slot_request) return pools_[waiter.pool].charge;
  return waiter.slot_request->count * waiter.slot_request->charge + charge_of(waiter.slot_request->beside);
}

// They are in the order in which the pool serves them. A caller who must wait for its template's `max` anyway is left
// out, so that it holds no memory back from other templates.
std::vector<WaiterId> PoolState::callers_within_max(const TemplateState& pool) const {
  std::vector<WaiterId> callers;
  int64_t room = int64_t{pool.counts.sizes.max} - pool.counts.taken();
  auto next = pool.queue.begin();
  const auto add_queue_before = [&](QueuePosition end) {
    for (; next != pool.queue.end() && *next < end && room > 0; ++next, --room) callers.push_back(next->waiter);
  };
  for (const QueuePosition position : pool.slot_queue) {
    add_queue_before(position);
    const Waiter& waiter = waiters_.at(position.waiter);
    const bool replaces = replaces_in_its_pool(waiter);
    if (!replaces) room -= waiter.slot_request->count;
    if (replaces || room >= 0) callers.push_back(position.waiter);
  }
  add_queue_before({.round = UINT64_MAX});
  return callers;
}

// The callers of all pools, by their arrival. But each pool's callers keep their own order, or the first could wait
// for memory that the second cannot use. So a caller counts as no earlier than those ahead of it in its pool.
std::vector<WaiterId> PoolState::callers_in_order() const {
  struct Caller {
    WaiterId id;
    WaiterId arrival;  ///< Ids rise with time.
  };
  std::vector<Caller> callers;
  for (const TemplateState& pool : pools_) {
    WaiterId arrival = 0;
    for (const WaiterId id : callers_within_max(pool)) {
      arrival = std::max(arrival, id);
      callers.push_back({id, arrival});
    }
  }
  std::ranges::stable_sort(callers, {}, &Caller::arrival);
  std::vector<WaiterId> ids(callers.size());
  std::ranges::transform(callers, ids.begin(), &Caller::id);
  return ids;
}

// Nobody who needs memory passes one who waits for it, or a large request would never be served.
void PoolState::admit_callers() {
  for (TemplateState& pool : pools_) {
    pool.admitted = 0;
    for (const QueuePosition position : pool.slot_queue) waiters_.at(position.waiter).admitted = false;
  }
  memory_promised_ = 0;
  short_of_memory_ = false;
  for (const WaiterId id : callers_in_order()) {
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
      if (waiter.slot_request) {
        waiter.admitted = true;
      } else {
        ++pools_[waiter.pool].admitted;
      }
    }
  }
}

}  // namespace sandpool::pool
