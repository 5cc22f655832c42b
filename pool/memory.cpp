// The part of the pool that sets what machines really use against `limits.memory`.
#include <algorithm>

#include "core/text.h"
#include "pool/pool.h"

namespace sandpool::pool {
namespace {

/// An emulator's translated code, or gVisor's own kernel.
constexpr uint64_t kSoftwareAllowance = 256 * kMiB;

// A guest's kernel keeps records of all its hardware's pages and blocks, also of those that it may not use.
Size most_of_host(const Size& size, const machine::Origin& origin) {
  const store::Hardware& hardware = origin.hardware();
  const uint64_t software = origin.backend->isolation() == "kvm" ? 0 : kSoftwareAllowance;
  const uint64_t files = origin.backend->has_own_kernel() ? 0 : size.disk;
  return {size.vcpus, size.memory + kMemoryAllowance + hardware.memory / 32 + software + files,
          size.disk + hardware.disk / 32 + 128 * kMiB};
}

}  // namespace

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

void Pool::hold_to(SlotId slot, const Size& size) {
  Slot& held = slots_.at(slot);
  held.size = size;
  held.machine->measure_disk();
  held.machine->vmm().limit_cpu(config_.jail.cpu_percent * size.vcpus);
  state_.lower_charge(slot, size.memory + kMemoryAllowance);
  settle_after_replies();
}

// The agent keeps a sandbox to its size. This is for root in the guest, who can undo that.
void Pool::keep_within_sizes() {
  std::vector<std::pair<SlotId, std::string>> beyond;
  for (const auto& [id, slot] : slots_) {
    if (!slot.size || !state_.is_leased(id)) continue;
    const io::Usage& used = slot.machine->reading().usage;
    const Size most = most_of_host(*slot.size, *slot.machine->origin());
    if (used.memory > most.memory) {
      beyond.emplace_back(id, cat("it took ", format_size(used.memory), " of the host's memory, and its size is ",
                                  format_size(slot.size->memory)));
    } else if (used.disk > most.disk) {
      beyond.emplace_back(id, cat("it took ", format_size(used.disk), " of the host's disk, and its size is ",
                                  format_size(slot.size->disk)));
    }
  }
  for (const auto& [id, why] : beyond) lose(id, why + "; ask for a larger one");
}

void Pool::on_metered() {
  keep_within_sizes();
  keep_within_memory();
  for (const auto& [slot, since] : std::map(yielding_)) {
    if (elapsed(since) >= kLongestYield) yield_cpu(slot, false);
  }
  settle();
}

}  // namespace sandpool::pool
