// The part of the pool's state machine that decides who is served next, and which machines to start.
#include <algorithm>

#include "core/text.h"
#include "pool/state.h"

namespace sandpool::pool {

using Kind = Action::Kind;

void PoolState::advance(TimePoint now) {
  serve_callers();
  while (refuse_late_callers(now)) serve_callers();  // they may have held others up
  size_reserves(now);
  end_delays(now);
  if (shutting_down_) return;
  start_machines();
  if (busy_machines() == 0) launch_spares();
}

void PoolState::serve_callers() {
  admit_callers();
  for (size_t i = 0; i < pools_.size(); ++i) {
    // A caller waits beside a warm machine only for memory.
    while (!pools_[i].warm.empty() && grant_to_first(pools_[i].warm.front())) {
    }
    serve_slot_requests(i);
  }
}

// Gives whether there were any.
bool PoolState::refuse_late_callers(TimePoint now) {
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
  return waiters_.size() < waiting;
}

void PoolState::serve_slot_requests(size_t index) {
  const std::set<QueuePosition>& queue = pools_[index].slot_queue;
  uint32_t promised = 0;  // to the requests ahead, which still wait
  for (auto next = queue.begin(); next != queue.end();) {
    const WaiterId id = next++->waiter;
    const Waiter& waiter = waiters_.at(id);
    deadlines_.emplace(waiter.deadline, id);  // in case it was lifted below
    if (!waiter.admitted) continue;
    if (replaces_in_its_pool(waiter) || slots_lacking(waiter, promised) <= 0) {
      grant_slots(id);
      continue;
    }
    // With room made, it waits only for machines to end. No later caller can pass it, so it needs no deadline.
    if (make_room(waiter, promised)) deadlines_.erase({waiter.deadline, id});
    promised += waiter.slot_request->count;
  }
}

// Those who wait for a machine of the template, and come before this request for slots.
uint32_t PoolState::callers_ahead_of(const Waiter& waiter) const {
  const std::set<QueuePosition>& queue = pools_[waiter.pool].queue;
  return std::distance(queue.begin(), queue.lower_bound(waiter.position));
}

// How far the pool would pass its `max` if it served this request and everybody ahead of it.
int64_t PoolState::slots_lacking(const Waiter& waiter, uint32_t promised) const {
  const PoolCounts& counts = pools_[waiter.pool].counts;
  const int64_t ahead_with_no_machine = std::max<int64_t>(0, int64_t{callers_ahead_of(waiter)} - counts.on_the_way());
  return counts.total() + ahead_with_no_machine + promised + waiter.slot_request->count - counts.sizes.max;
}

// Gives whether enough machines are now stopping.
bool PoolState::make_room(const Waiter& waiter, uint32_t promised) {
  while (slots_lacking(waiter, promised) > pools_[waiter.pool].counts.in(Phase::stopping)) {
    if (!stop_unclaimed_machine(waiter.pool, callers_ahead_of(waiter))) return false;
  }
  return true;
}

// The least advanced goes first. The callers ahead keep one each of the machines that are on the way.
bool PoolState::stop_unclaimed_machine(size_t index, uint32_t callers_ahead) {
  const PoolCounts& counts = pools_[index].counts;
  for (const Phase phase : {Phase::spare, Phase::starting, Phase::priming, Phase::warm}) {
    const bool on_the_way = phase == Phase::starting || phase == Phase::priming;
    if (counts.in(phase) == 0 || (on_the_way && counts.on_the_way() <= callers_ahead)) continue;
    const auto is_one = [&](const auto& slot) { return slot.second.pool == index && slot.second.phase == phase; };
    stop(std::ranges::find_if(slots_, is_one)->first);
    return true;
  }
  return false;
}

void PoolState::grant_slots(WaiterId id) {
  const Waiter waiter = waiters_.at(id);
  const SlotRequest& request = waiter.slot_request.value();
  if (!replaces_in_its_pool(waiter)) pools_[waiter.pool].fairness.serve(waiter.position);
  memory_promised_ -= std::min(memory_promised_, memory_needed(waiter));
  cancel(id);
  actions_.push_back(
      {.kind = Kind::grant_slots, .pool = waiter.pool, .slot = last_slot_ + 1, .waiter = id, .count = request.count});
  for (uint32_t i = 0; i < request.count; ++i) charge(add_slot(waiter.pool, Phase::requested), request.charge);
}

// If memory is short, every minimum comes before any growth, and pools come in their order.
void PoolState::size_reserves(TimePoint now) {
  uint64_t memory_left = memory_for_reserves_;
  const auto grow_to = [&](TemplateState& pool, uint32_t wanted) {
    const uint64_t affordable = memory_left / std::max<uint64_t>(pool.memory_each, 1);
    const uint64_t more = std::min<uint64_t>(wanted - pool.counts.target, affordable);
    pool.counts.target += more;
    memory_left -= more * pool.memory_each;
  };
  for (TemplateState& pool : pools_) {
    pool.counts.target = 0;
    grow_to(pool, pool.counts.sizes.warm);
  }
  for (TemplateState& pool : pools_) {
    grow_to(pool, std::max(pool.counts.sizes.warm, pool.demand.need(now)));
    while (pool.warm.size() > pool.counts.target) stop(pool.warm.front());
  }
}

void PoolState::end_delays(TimePoint now) {
  for (TemplateState& pool : pools_) {
    if (pool.resting_until && *pool.resting_until <= now) pool.resting_until.reset();
    if (pool.refill_at && (*pool.refill_at <= now || pool.warm.empty())) pool.refill_at.reset();
  }
}

void PoolState::start_machines() {
  uint32_t starting = 0;
  for (const TemplateState& pool : pools_) starting += pool.counts.in(Phase::starting);
  for (; starting < parallel_starts_; ++starting) {
    const auto pool = neediest_pool(busy_machines());
    if (!pool) return;
    const SlotId slot = pools_[*pool].spares.empty() ? launch(*pool) : pools_[*pool].spares.front();
    move(slot, Phase::starting);
    actions_.push_back({Kind::start, *pool, slot});
  }
}

// Those that make refill wait in every pool.
uint32_t PoolState::busy_machines() const {
  uint32_t busy = 0;
  for (const TemplateState& pool : pools_)
    busy += pool.counts.sizes.of_client ? pool.counts.in(Phase::starting) : pool.counts.on_the_way();
  return busy;
}

std::optional<size_t> PoolState::neediest_pool(uint32_t busy) const {
  std::optional<size_t> neediest;
  std::optional<Need> most_urgent;
  for (size_t i = 0; i < pools_.size(); ++i) {
    const std::optional<Need> need = need_of(pools_[i], busy);
    if (!need || (most_urgent && *most_urgent <= *need)) continue;
    neediest = i;
    most_urgent = need;
  }
  return neediest;
}

// Callers come before reserves, and the longest waiting first. Among reserves, the emptiest comes first.
std::optional<PoolState::Need> PoolState::need_of(const TemplateState& pool, uint32_t busy) const {
  const PoolCounts& counts = pool.counts;
  const bool has_room = counts.total() < counts.sizes.max || !pool.spares.empty();
  if (!pool.may_start() || !has_room) return {};

  // Each machine that is starting serves one caller. Priming can take far longer, so no caller counts on that.
  const uint32_t callers = std::min(counts.waiting, pool.admitted);
  if (const uint32_t served = counts.in(Phase::starting); served < callers) {
    const QueuePosition next = *std::next(pool.queue.begin(), served);
    const bool slots_come_first = !pool.slot_queue.empty() && *pool.slot_queue.begin() < next;
    if (slots_come_first) return {};
    return Need{Need::For::caller, next.waiter};
  }

  const uint32_t reserve = counts.on_the_way() + counts.in(Phase::warm)-callers;
  if (counts.sizes.of_client) busy += counts.in(Phase::priming);  // which holds up only its own pool
  if (reserve >= counts.target || busy >= parallel_starts_ || !pool.slot_queue.empty()) return {};
  return Need{Need::For::reserve, reserve};
}

void PoolState::launch_spares() {
  for (size_t i = 0; i < pools_.size(); ++i) {
    const TemplateState& pool = pools_[i];
    const PoolCounts& counts = pool.counts;
    if (!pool.may_start() || !pool.slot_queue.empty() || counts.in(Phase::requested) > 0) continue;
    while (pool.spares.size() < counts.sizes.spare && counts.total() < counts.sizes.max) launch(i);
  }
}

}  // namespace sandpool::pool
