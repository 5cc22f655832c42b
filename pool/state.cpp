#include "pool/state.h"

#include <algorithm>

#include "core/text.h"

namespace sandpool::pool {
namespace {

using Kind = Action::Kind;

Error shutting_down() { return {Code::shutting_down, "the daemon is shutting down; try again once it is back"}; }

}  // namespace

size_t PoolState::add_pool(std::string name, Sizes sizes) {
  Pool added{{std::move(name), sizes, sizes.warm}, Demand(sizes.warm_max, sizes.shrink_after)};
  const auto unused = std::ranges::find_if(
      pools_, [](const Pool& pool) { return pool.retired && pool.counts.total() + pool.counts.placing == 0; });
  const size_t index = unused - pools_.begin();
  (unused != pools_.end() ? void(*unused = std::move(added)) : pools_.push_back(std::move(added)));
  return index;
}

void PoolState::retire(size_t pool, const Error& error) {
  Pool& retired = pools_.at(pool);
  retired.retired = true;
  retired.counts.ready = false;
  retired.counts.sizes.warm = 0;
  retired.demand = Demand(0, Millis(0));
  while (!retired.queue.empty()) refuse(retired.queue.begin()->waiter, error);
  while (!retired.spares.empty()) stop(retired.spares.front());
}

void PoolState::resize(size_t pool, Sizes sizes) {
  Pool& resized = pools_.at(pool);
  resized.counts.sizes = sizes;
  resized.demand.set_bounds(sizes.warm_max, sizes.shrink_after);
  while (resized.spares.size() > sizes.spare) stop(resized.spares.front());
}

void PoolState::template_ready(size_t pool, uint64_t charge) {
  Pool& renewed = pools_.at(pool);
  renewed.charge = charge;
  renewed.counts.ready = true;
  renewed.back_off = Millis(0);
  renewed.resting_until.reset();
  renewed.memory_each = 0;
  for (const auto& [id, slot] : slots_) {
    if (slot.pool == pool && slot.phase != Phase::leased && slot.phase != Phase::restoring) stop(id);
  }
}

void PoolState::template_failed(size_t pool, const Error& error) {
  Pool& failed = pools_.at(pool);
  ++failed.counts.failures;
  failed.counts.last_failure = error.message;
  while (!failed.counts.ready && !failed.queue.empty()) refuse(failed.queue.begin()->waiter, error);
}

std::optional<SlotId> PoolState::take_warm(size_t pool, TimePoint now) {
  Pool& wanted = pools_.at(pool);
  if (wanted.warm.empty() || !wanted.queue.empty()) return {};
  if (short_of_memory_ || memory_promised_ + wanted.charge > free_memory()) return {};
  wanted.demand.on_caller(now);
  const SlotId slot = wanted.warm.front();
  move(slot, Phase::leased);
  charge(slot, wanted.charge);
  ++wanted.counts.hits;
  if (!wanted.refill_at) wanted.refill_at = now + kRefillDelay;
  return slot;
}

bool PoolState::may_queue(size_t pool, WaiterId waiter, const Owner& owner) {
  const PoolCounts& counts = pools_[pool].counts;
  if (!draining_ && counts.waiting + counts.placing < queue_limit_) return true;
  if (const auto displaced = pools_[pool].fairness.to_displace(owner)) {
    refuse(*displaced,
           {Code::overloaded, cat("the queue is full, and you have more than your share of it; wait for fewer "
                                  "at once, or raise limits.queue. ",
                                  describe(pool))});
    return true;
  }
  Error error = draining_ ? shutting_down()
                          : Error{Code::overloaded,
                                  cat("the queue is full; try again later, or raise limits.queue. ", describe(pool))};
  actions_.push_back({Kind::refuse, pool, 0, waiter, false, std::move(error)});
  return false;
}

QueuePosition PoolState::enqueue(size_t pool, WaiterId waiter, Millis wait, TimePoint now, const Owner& owner,
                                 std::optional<Placement> placement) {
  const QueuePosition place = pools_[pool].fairness.join(owner, waiter);
  waiters_.emplace(waiter, Waiter{pool, wait, now + wait, owner, place, placement});
  deadlines_.emplace(now + wait, waiter);
  return place;
}

void PoolState::acquire(size_t pool, WaiterId waiter, Millis wait, TimePoint now, const Owner& owner) {
  if (const auto slot = take_warm(pool, now)) return actions_.push_back({Kind::grant, pool, *slot, waiter, true});
  Pool& wanted = pools_.at(pool);
  if (!draining_) {
    wanted.demand.on_caller(now);
    ++wanted.counts.misses;
  }
  if (!may_queue(pool, waiter, owner)) return;
  wanted.queue.insert(enqueue(pool, waiter, wait, now, owner, {}));
  ++wanted.counts.waiting;
}

bool PoolState::replaces_in_its_pool(const Waiter& waiter) const {
  const auto replaced = slots_.find(waiter.placement->replaces);
  return replaced != slots_.end() && replaced->second.pool == waiter.pool;
}

void PoolState::place(size_t pool, WaiterId waiter, Millis wait, Placement placement, TimePoint now,
                      const Owner& owner) {
  Pool& wanted = pools_.at(pool);
  const PoolCounts& counts = wanted.counts;
  const uint32_t taken = counts.in(Phase::leased) + counts.in(Phase::restoring) + counts.waiting + counts.placing;
  const bool has_room =
      replaces_in_its_pool({.pool = pool, .placement = placement}) || taken + placement.count <= counts.sizes.max;
  if ((draining_ || !has_room || short_of_memory_) && !may_queue(pool, waiter, owner)) return;
  wanted.placements.insert(enqueue(pool, waiter, wait, now, owner, placement));
  wanted.counts.placing += placement.count;
}

SlotId PoolState::add_leased(size_t pool, uint64_t memory) {
  slots_.emplace(++last_slot_, Slot{pool, Phase::leased});
  ++pools_.at(pool).counts.phases.at(static_cast<size_t>(Phase::leased));
  charge(last_slot_, memory);
  return last_slot_;
}

void PoolState::cancel(WaiterId waiter) {
  const auto node = waiters_.extract(waiter);
  if (!node) return;
  deadlines_.erase({node.mapped().deadline, waiter});
  Pool& pool = pools_[node.mapped().pool];
  const QueuePosition place = node.mapped().place;
  pool.fairness.leave(node.mapped().owner, place);
  pool.counts.waiting -= pool.queue.erase(place);
  if (pool.placements.erase(place) > 0) pool.counts.placing -= node.mapped().placement->count;
}

void PoolState::release(SlotId slot) { stop(slot); }

void PoolState::started(SlotId slot) {
  if (slots_.at(slot).phase == Phase::restoring) return move(slot, Phase::leased);
  if (slots_.at(slot).phase != Phase::starting || grant_to_first(slot)) return;
  const size_t pool = slots_.at(slot).pool;
  const PoolCounts& counts = pools_[pool].counts;
  if (counts.in(Phase::warm) + counts.in(Phase::priming) >= counts.target) return stop(slot);  // its caller has left
  move(slot, Phase::priming);
  actions_.push_back({Kind::prime, pool, slot});
}

void PoolState::primed(SlotId slot) {
  if (slots_.at(slot).phase != Phase::priming || grant_to_first(slot)) return;
  move(slot, Phase::warm);
  pools_[slots_.at(slot).pool].back_off = Millis(0);
}

void PoolState::failed(SlotId slot, const std::string& reason, TimePoint now) {
  const Slot was = slots_.at(slot);
  stop(slot);
  // A tenant can crash its own guest.
  if (was.phase == Phase::leased || was.phase == Phase::restoring || was.phase == Phase::stopping) return;
  Pool& pool = pools_[was.pool];
  ++pool.counts.failures;
  pool.counts.last_failure = reason;
  if (pool.resting_until) return;  // machines that fail together count once
  pool.back_off = std::clamp(pool.back_off * 2, kFirstBackOff, kLongestBackOff);
  pool.resting_until = now + pool.back_off;
}

void PoolState::stopped(SlotId slot) {
  memory_charged_ -= slots_.at(slot).charge;
  --pools_[slots_.at(slot).pool].counts.phases.at(static_cast<size_t>(Phase::stopping));
  slots_.erase(slot);
}

void PoolState::measured(size_t pool, Millis refill, uint64_t memory) {
  Pool& known = pools_.at(pool);
  known.demand.on_refill(refill);
  known.memory_each = known.memory_each == 0 ? memory : (3 * known.memory_each + memory) / 4;
}

void PoolState::drain() {
  draining_ = true;
  while (!waiters_.empty()) refuse(WaiterId{waiters_.begin()->first}, shutting_down());
  for (const auto& [id, slot] : slots_) {
    if (slot.phase != Phase::leased) stop(id);
  }
}

void PoolState::advance(TimePoint now) {
  admit_callers();
  for (size_t i = 0; i < pools_.size(); ++i) {
    // Callers wait beside a warm sandbox only for memory.
    while (!pools_[i].warm.empty() && grant_to_first(pools_[i].warm.front())) {
    }
    serve_placements(i);
  }
  const size_t waiting = waiters_.size();
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    const WaiterId id = deadlines_.begin()->second;
    const Waiter waiter = waiters_.at(id);
    const std::string remedy = remedy_for_waiting(waiter.pool);
    cancel(id);
    Error late{Code::timeout, cat("no sandbox was free within ", format_duration(waiter.wait), "; ", remedy, ". ",
                                  describe(waiter.pool))};
    actions_.push_back({Kind::refuse, waiter.pool, 0, id, false, std::move(late)});
  }
  if (waiters_.size() < waiting) return advance(now);  // they may have held others up
  size_reserves(now);
  uint32_t starting = 0;
  uint32_t priming = 0;
  for (Pool& pool : pools_) {
    if (pool.resting_until && *pool.resting_until <= now) pool.resting_until.reset();
    if (pool.refill_at && (*pool.refill_at <= now || pool.warm.empty())) pool.refill_at.reset();
    starting += pool.counts.in(Phase::starting);
    priming += pool.counts.sizes.of_client ? 0 : pool.counts.in(Phase::priming);
  }
  for (; starting < parallel_starts_ && !draining_; ++starting) {
    const auto pool = neediest_pool(starting + priming);
    if (!pool) break;
    const SlotId slot = pools_[*pool].spares.empty() ? launch(*pool) : pools_[*pool].spares.front();
    move(slot, Phase::starting);
    actions_.push_back({Kind::start, *pool, slot});
  }
  // Spares come last of all.
  for (size_t i = 0; i < pools_.size() && starting + priming == 0 && !draining_; ++i) {
    const Pool& pool = pools_[i];
    const PoolCounts& counts = pool.counts;
    if (!counts.ready || pool.resting_until || pool.refill_at || counts.placing + counts.in(Phase::restoring) > 0)
      continue;
    while (pool.spares.size() < counts.sizes.spare && counts.total() < counts.sizes.max) launch(i);
  }
}

void PoolState::serve_placements(size_t index) {
  Pool& pool = pools_[index];
  PoolCounts& counts = pool.counts;
  uint32_t promised = 0;
  for (auto next = pool.placements.begin(); next != pool.placements.end();) {
    const WaiterId id = next++->waiter;
    const Waiter waiter = waiters_.at(id);
    const Placement placement = waiter.placement.value();
    const bool replaces = replaces_in_its_pool(waiter);
    deadlines_.emplace(waiter.deadline, id);
    if (!waiter.admitted) continue;
    // Room is kept for those who came earlier for a sandbox of the template.
    const auto earlier = static_cast<uint32_t>(std::distance(pool.queue.begin(), pool.queue.lower_bound(waiter.place)));
    const auto wanted = [&] {
      return counts.total() + promised + earlier - std::min(earlier, counts.on_the_way()) + placement.count;
    };
    const auto is_coming = [&] { return wanted() - counts.in(Phase::stopping) <= counts.sizes.max; };
    if (!replaces && wanted() > counts.sizes.max) {
      while (!is_coming() && make_room(index, earlier)) {
      }
      // Then it waits only for machines to end, and no later caller can pass it.
      if (is_coming()) deadlines_.erase({waiter.deadline, id});
      promised += placement.count;
      continue;
    }
    if (!replaces) pool.fairness.serve(waiter.place);
    memory_promised_ -= std::min(memory_promised_, memory_needed(waiter));
    cancel(id);
    actions_.push_back(
        {.kind = Kind::place, .pool = index, .slot = last_slot_ + 1, .waiter = id, .count = placement.count});
    for (uint32_t i = 0; i < placement.count; ++i) {
      slots_.emplace(++last_slot_, Slot{index, Phase::restoring});
      charge(last_slot_, placement.charge);
    }
    counts.phases.at(static_cast<size_t>(Phase::restoring)) += placement.count;
  }
}

bool PoolState::make_room(size_t index, uint32_t earlier_callers) {
  const PoolCounts& counts = pools_[index].counts;
  for (const Phase phase : {Phase::spare, Phase::starting, Phase::priming, Phase::warm}) {
    const bool on_the_way = phase == Phase::starting || phase == Phase::priming;
    if (counts.in(phase) == 0 || (on_the_way && counts.on_the_way() <= earlier_callers)) continue;
    stop(std::ranges::find_if(slots_, [&](const auto& slot) {
           return slot.second.pool == index && slot.second.phase == phase;
         })->first);
    return true;
  }
  return false;
}

size_t PoolState::retired_pools() const {
  return std::ranges::count_if(pools_, [](const Pool& pool) { return pool.retired && pool.counts.total() > 0; });
}

SlotId PoolState::launch(size_t pool) {
  slots_.emplace(++last_slot_, Slot{pool, Phase::spare});
  pools_[pool].spares.push_back(last_slot_);
  ++pools_[pool].counts.phases.at(static_cast<size_t>(Phase::spare));
  actions_.push_back({Kind::launch, pool, last_slot_});
  return last_slot_;
}

// If memory is short, every minimum comes before any growth, and pools come in their order.
void PoolState::size_reserves(TimePoint now) {
  uint64_t left = memory_for_reserves_;
  const auto grow = [&](Pool& pool, uint32_t wanted) {
    const uint64_t more =
        std::min<uint64_t>(wanted - pool.counts.target, left / std::max<uint64_t>(pool.memory_each, 1));
    pool.counts.target += more;
    left -= more * pool.memory_each;
  };
  for (Pool& pool : pools_) {
    pool.counts.target = 0;
    grow(pool, pool.counts.sizes.warm);
  }
  for (Pool& pool : pools_) {
    grow(pool, std::max(pool.counts.sizes.warm, pool.demand.need(now)));
    while (pool.warm.size() > pool.counts.target) stop(pool.warm.front());
  }
}

/// Callers come before reserves, and the longest waiting first. Among reserves, the emptiest comes first.
/// Priming can take far longer than a start, so a caller counts on no machine that is being primed.
std::optional<size_t> PoolState::neediest_pool(uint32_t busy) const {
  std::optional<size_t> best;
  std::pair<bool, uint64_t> best_rank;
  for (size_t i = 0; i < pools_.size(); ++i) {
    const Pool& pool = pools_[i];
    const PoolCounts& counts = pool.counts;
    const uint32_t supply = counts.on_the_way() + counts.in(Phase::warm);
    const uint32_t starting = counts.in(Phase::starting);
    const uint32_t waiting = std::min(counts.waiting, pool.admitted);
    const bool for_reserve = starting >= waiting;
    if (!counts.ready || pool.resting_until || pool.refill_at ||
        (counts.total() >= counts.sizes.max && pool.spares.empty()))
      continue;
    if (!pool.placements.empty() &&
        (for_reserve || *std::next(pool.queue.begin(), starting) > *pool.placements.begin()))
      continue;
    const bool reserves_too = busy + (counts.sizes.of_client ? counts.in(Phase::priming) : 0) < parallel_starts_;
    if (for_reserve && (!reserves_too || supply >= counts.target + waiting)) continue;
    const std::pair<bool, uint64_t> rank{
        for_reserve, for_reserve ? supply - waiting : std::next(pool.queue.begin(), starting)->waiter};
    if (!best || rank < best_rank) {
      best = i;
      best_rank = rank;
    }
  }
  return best;
}

std::optional<TimePoint> PoolState::next_wakeup() const {
  std::optional<TimePoint> earliest;
  if (!deadlines_.empty()) earliest = deadlines_.begin()->first;
  for (const Pool& pool : pools_) {
    for (const auto& time : {pool.resting_until, pool.refill_at, pool.demand.next_fall()}) {
      if (time && (!earliest || time < earliest)) earliest = time;
    }
  }
  return earliest;
}

bool PoolState::refilling() const {
  return std::ranges::any_of(pools_, [](const Pool& pool) { return pool.counts.on_the_way() > 0; });
}

std::optional<Action> PoolState::next_action() {
  if (actions_.empty()) return {};
  Action action = std::move(actions_.front());
  actions_.pop_front();
  return action;
}

void PoolState::move(SlotId slot, Phase phase) {
  Slot& moved = slots_.at(slot);
  Pool& pool = pools_[moved.pool];
  if (moved.phase == Phase::warm) pool.warm.erase(std::ranges::find(pool.warm, slot));
  if (moved.phase == Phase::spare) std::erase(pool.spares, slot);
  if (phase == Phase::warm) pool.warm.push_back(slot);
  --pool.counts.phases.at(static_cast<size_t>(moved.phase));
  ++pool.counts.phases.at(static_cast<size_t>(phase));
  moved.phase = phase;
}

void PoolState::stop(SlotId slot) {
  if (slots_.at(slot).phase == Phase::stopping) return;
  move(slot, Phase::stopping);
  actions_.push_back({Kind::stop, slots_.at(slot).pool, slot});
}

bool PoolState::grant_to_first(SlotId slot) {
  const size_t pool = slots_.at(slot).pool;
  if (pools_[pool].queue.empty()) return false;
  admit_callers();
  if (pools_[pool].admitted == 0) return false;
  --pools_[pool].admitted;
  memory_promised_ -= pools_[pool].charge;
  charge(slot, pools_[pool].charge);
  const WaiterId waiter = pools_[pool].queue.begin()->waiter;
  pools_[pool].fairness.serve(*pools_[pool].queue.begin());
  cancel(waiter);
  move(slot, Phase::leased);
  pools_[pool].back_off = Millis(0);
  actions_.push_back({Kind::grant, pool, slot, waiter, false});
  return true;
}

void PoolState::refuse(WaiterId waiter, Error error) {
  actions_.push_back({Kind::refuse, waiters_.at(waiter).pool, 0, waiter, false, std::move(error)});
  cancel(waiter);
}

// Three times running. Only a pool that still tries counts, as one that nobody is sent to could never be seen to mend.
bool PoolState::fails_to_start(size_t pool) const {
  const Pool& one = pools_[pool];
  return one.back_off >= 4 * kFirstBackOff && one.warm.empty() && one.counts.target + one.counts.waiting > 0;
}

std::string PoolState::blocked(size_t pool) const {
  const Pool& one = pools_.at(pool);
  if (one.charge > memory_limit_) {
    return cat("each sandbox needs ", format_size(one.charge), " of memory, and limits.memory is ",
               format_size(memory_limit_), "; raise limits.memory, or lower the template's memory");
  }
  return fails_to_start(pool) ? "its sandboxes fail to start: " + one.counts.last_failure : "";
}

std::string PoolState::remedy_for_waiting(size_t pool) const {
  if (fails_to_start(pool)) return "the template's sandboxes fail to start, so mend the cause below";
  if (!short_of_memory_) return "wait longer, release one, or raise max";
  return cat("wait longer, release one, or raise limits.memory, of whose ", format_size(memory_limit_),
             " the leased sandboxes and the checkpoints that they run from leave ", format_size(free_memory()));
}

std::string PoolState::describe(size_t pool) const {
  const PoolCounts& counts = pools_[pool].counts;
  return cat("Template ", counts.name, counts.ready ? "" : " is still being built, and", " has ",
             counts.in(Phase::warm), " warm, ", counts.on_the_way() + counts.in(Phase::restoring), " starting, ",
             counts.in(Phase::leased), " leased, ", counts.in(Phase::stopping), " stopping and ",
             counts.waiting + counts.placing, " waiting, with a max of ", counts.sizes.max,
             counts.last_failure.empty() ? "" : cat(". Its last failure: ", counts.last_failure));
}

}  // namespace sandpool::pool
