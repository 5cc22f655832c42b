#include "pool/state.h"

#include <algorithm>

#include "core/text.h"

namespace sandpool::pool {
namespace {

using Kind = Action::Kind;

Error shutting_down() { return {Code::shutting_down, "the daemon is shutting down; try again once it is back"}; }

}  // namespace

size_t PoolState::add_pool(std::string name, Sizes sizes) {
  TemplateState added{{std::move(name), sizes, sizes.warm}, Demand(sizes.warm_max, sizes.shrink_after)};
  const auto unused = std::ranges::find_if(pools_, [](const TemplateState& pool) {
    return pool.retired && pool.counts.total() + pool.counts.slots_awaited == 0;
  });
  const size_t index = unused - pools_.begin();
  if (unused != pools_.end()) {
    *unused = std::move(added);
  } else {
    pools_.push_back(std::move(added));
  }
  return index;
}

void PoolState::retire(size_t pool, const Error& error) {
  TemplateState& retired = pools_.at(pool);
  retired.retired = true;
  retired.counts.ready = false;
  retired.counts.sizes.warm = 0;
  retired.demand = Demand(0, Millis(0));
  while (!retired.queue.empty()) refuse(retired.queue.begin()->waiter, error);
  while (!retired.spares.empty()) stop(retired.spares.front());
}

void PoolState::resize(size_t pool, Sizes sizes) {
  TemplateState& resized = pools_.at(pool);
  resized.counts.sizes = sizes;
  resized.demand.set_bounds(sizes.warm_max, sizes.shrink_after);
  while (resized.spares.size() > sizes.spare) stop(resized.spares.front());
}

void PoolState::template_ready(size_t pool, uint64_t charge) {
  TemplateState& renewed = pools_.at(pool);
  renewed.charge = charge;
  renewed.counts.ready = true;
  renewed.back_off = Millis(0);
  renewed.resting_until.reset();
  renewed.memory_each = 0;
  for (const auto& [id, slot] : slots_) {
    if (slot.pool == pool && slot.phase != Phase::leased && slot.phase != Phase::requested) stop(id);
  }
}

void PoolState::template_asleep(size_t pool) {
  template_ready(pool, pools_.at(pool).charge);
  pools_[pool].counts.ready = false;
}

void PoolState::template_failed(size_t pool, const Error& error) {
  TemplateState& failed = pools_.at(pool);
  ++failed.counts.failures;
  failed.counts.last_failure = error.message;
  while (!failed.counts.ready && !failed.queue.empty()) refuse(failed.queue.begin()->waiter, error);
}

std::optional<SlotId> PoolState::take_warm(size_t pool, TimePoint now) {
  TemplateState& wanted = pools_.at(pool);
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
  if (!shutting_down_ && counts.waiting + counts.slots_awaited < queue_limit_) return true;
  if (const auto displaced = pools_[pool].fairness.to_displace(owner)) {
    refuse(*displaced,
           {Code::overloaded, cat("the queue is full, and you have more than your share of it; wait for fewer "
                                  "at once, or raise limits.queue. ",
                                  describe(pool))});
    return true;
  }
  Error error =
      shutting_down_
          ? shutting_down()
          : Error{Code::overloaded, cat("the queue is full; try again later, or raise limits.queue. ", describe(pool))};
  actions_.push_back({Kind::refuse, pool, 0, waiter, false, std::move(error)});
  return false;
}

QueuePosition PoolState::enqueue(size_t pool, WaiterId waiter, Millis wait, TimePoint now, const Owner& owner,
                                 std::optional<SlotRequest> slot_request) {
  const QueuePosition position = pools_[pool].fairness.join(owner, waiter);
  waiters_.emplace(waiter, Waiter{pool, wait, now + wait, owner, position, slot_request});
  deadlines_.emplace(now + wait, waiter);
  return position;
}

void PoolState::acquire(size_t pool, WaiterId waiter, Millis wait, TimePoint now, const Owner& owner) {
  if (const auto slot = take_warm(pool, now)) return actions_.push_back({Kind::grant, pool, *slot, waiter, true});
  TemplateState& wanted = pools_.at(pool);
  if (!shutting_down_) {
    wanted.demand.on_caller(now);
    ++wanted.counts.misses;
  }
  if (!may_queue(pool, waiter, owner)) return;
  wanted.queue.insert(enqueue(pool, waiter, wait, now, owner, {}));
  ++wanted.counts.waiting;
}

bool PoolState::replaces_in_its_pool(const Waiter& waiter) const {
  const auto replaced = slots_.find(waiter.slot_request->replaces);
  return replaced != slots_.end() && replaced->second.pool == waiter.pool;
}

void PoolState::request_slots(size_t pool, WaiterId waiter, Millis wait, SlotRequest slot_request, TimePoint now,
                              const Owner& owner) {
  TemplateState& wanted = pools_.at(pool);
  const PoolCounts& counts = wanted.counts;
  const uint32_t spoken_for = counts.taken() + counts.waiting + counts.slots_awaited;
  const bool has_room = replaces_in_its_pool({.pool = pool, .slot_request = slot_request}) ||
                        spoken_for + slot_request.count <= counts.sizes.max;
  if ((shutting_down_ || !has_room || short_of_memory_) && !may_queue(pool, waiter, owner)) return;
  wanted.slot_queue.insert(enqueue(pool, waiter, wait, now, owner, slot_request));
  wanted.counts.slots_awaited += slot_request.count;
}

SlotId PoolState::add_leased(size_t pool, uint64_t memory) {
  const SlotId slot = add_slot(pool, Phase::leased);
  charge(slot, memory);
  return slot;
}

void PoolState::cancel(WaiterId waiter) {
  const auto node = waiters_.extract(waiter);
  if (!node) return;
  deadlines_.erase({node.mapped().deadline, waiter});
  TemplateState& pool = pools_[node.mapped().pool];
  const QueuePosition position = node.mapped().position;
  pool.fairness.leave(node.mapped().owner, position);
  pool.counts.waiting -= pool.queue.erase(position);
  if (pool.slot_queue.erase(position) > 0) pool.counts.slots_awaited -= node.mapped().slot_request->count;
}

void PoolState::release(SlotId slot) { stop(slot); }

void PoolState::started(SlotId slot) {
  if (slots_.at(slot).phase == Phase::requested) return move(slot, Phase::leased);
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
  if (was.phase == Phase::leased || was.phase == Phase::requested || was.phase == Phase::stopping) return;
  TemplateState& pool = pools_[was.pool];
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
  TemplateState& known = pools_.at(pool);
  known.demand.on_refill(refill);
  known.memory_each = known.memory_each == 0 ? memory : (3 * known.memory_each + memory) / 4;
}

void PoolState::shut_down() {
  shutting_down_ = true;
  while (!waiters_.empty()) refuse(WaiterId{waiters_.begin()->first}, shutting_down());
  for (const auto& [id, slot] : slots_) {
    if (slot.phase != Phase::leased) stop(id);
  }
}

size_t PoolState::retired_pools() const {
  return std::ranges::count_if(pools_,
                               [](const TemplateState& pool) { return pool.retired && pool.counts.total() > 0; });
}

SlotId PoolState::add_slot(size_t pool, Phase phase) {
  slots_.emplace(++last_slot_, Slot{pool, phase});
  ++pools_.at(pool).counts.phases.at(static_cast<size_t>(phase));
  return last_slot_;
}

SlotId PoolState::launch(size_t pool) {
  const SlotId slot = add_slot(pool, Phase::spare);
  pools_[pool].spares.push_back(slot);
  actions_.push_back({Kind::launch, pool, slot});
  return slot;
}

std::optional<TimePoint> PoolState::next_wakeup() const {
  std::optional<TimePoint> earliest;
  if (!deadlines_.empty()) earliest = deadlines_.begin()->first;
  for (const TemplateState& pool : pools_) {
    for (const auto& time : {pool.resting_until, pool.refill_at, pool.demand.next_fall()}) {
      if (time && (!earliest || time < earliest)) earliest = time;
    }
  }
  return earliest;
}

bool PoolState::refilling() const {
  return std::ranges::any_of(pools_, [](const TemplateState& pool) { return pool.counts.on_the_way() > 0; });
}

std::optional<Action> PoolState::next_action() {
  if (actions_.empty()) return {};
  Action action = std::move(actions_.front());
  actions_.pop_front();
  return action;
}

void PoolState::move(SlotId slot, Phase phase) {
  Slot& moved = slots_.at(slot);
  TemplateState& pool = pools_[moved.pool];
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
  const TemplateState& one = pools_[pool];
  return one.back_off >= 4 * kFirstBackOff && one.warm.empty() && one.counts.target + one.counts.waiting > 0;
}

std::string PoolState::blocked(size_t pool) const {
  const TemplateState& one = pools_.at(pool);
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
             counts.in(Phase::warm), " warm, ", counts.on_the_way() + counts.in(Phase::requested), " starting, ",
             counts.in(Phase::leased), " leased, ", counts.in(Phase::stopping), " stopping and ",
             counts.waiting + counts.slots_awaited, " waiting, with a max of ", counts.sizes.max,
             counts.last_failure.empty() ? "" : cat(". Its last failure: ", counts.last_failure));
}

}  // namespace sandpool::pool
