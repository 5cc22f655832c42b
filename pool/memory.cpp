// The part of the pool that sets what machines really use against `limits.memory`.
#include <algorithm>

#include "core/text.h"
#include "pool/pool.h"

namespace sandpool::pool {

machine::Meter::Machines Pool::machines_to_measure() const {
  machine::Meter::Machines machines;
  for (const auto& [id, slot] : slots_) {
    if (state_.phase(id) != Phase::warm) machines.push_back(slot.machine);
  }
  return machines;
}

void Pool::budget_reserves() {
  uint64_t left = state_.free_memory() - std::min(state_.free_memory(), shared_memory_);
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    for (const SlotId id : state_.spares(pool)) {
      if (const auto spare = slots_.find(id); spare != slots_.end())
        left -= std::min(left, spare->second.machine->reading().usage.memory);
    }
  }
  state_.set_memory_for_reserves(left);
}

// Charges leave out an unpacked checkpoint, gVisor's files, and an emulator that translates unusually much code.
void Pool::keep_within_memory() {
  uint64_t held = 0;
  uint64_t uncharged = 0;
  std::pair<uint64_t, SlotId> furthest_over;
  std::set<const machine::Origin*> origins;
  for (const auto& [id, slot] : slots_) {
    if (!state_.is_leased(id)) continue;
    const uint64_t own = slot.machine->reading().usage.memory;
    const uint64_t over = own - std::min(own, state_.charge_of(id));
    held += own;
    uncharged +=
        over + (origins.insert(slot.machine->origin().get()).second ? slot.machine->origin()->shared_bytes : 0);
    furthest_over = std::max(furthest_over, {over, id});
  }
  state_.set_uncharged_memory(uncharged);
  memory_ceiling_ = held <= memory_budget_ ? memory_budget_ : std::max(memory_budget_, memory_ceiling_);
  const auto [over, id] = furthest_over;
  if (held <= memory_ceiling_ || over == 0) return;
  lose(id, cat("all sandboxes together passed limits.memory, which is ", format_size(memory_ceiling_), ", and it held ",
               format_size(over), " more than its share; raise that limit, or its template's memory"));
}

void Pool::on_metered() {
  keep_within_memory();
  for (const auto& [slot, since] : std::map(yielding_)) {
    if (elapsed(since) >= kLongestYield) yield_cpu(slot, false);
  }
  settle();
}

}  // namespace sandpool::pool
