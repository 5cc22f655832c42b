// A fake clock and fake machines for the pool's state machine.
#pragma once

#include "pool/state.h"
#include "tests/support/checks.h"

namespace sandpool::testing {

using pool::Action;
using pool::Phase;
using pool::PoolCounts;
using pool::PoolState;
using pool::Sizes;
using pool::SlotId;
using pool::SlotRequest;
using pool::WaiterId;
using Kind = Action::Kind;

/// Carries out actions on a model of its own, and checks each against the rules.
struct World {
  struct Machine {
    size_t pool;
    Phase phase;
    uint64_t charge = 0;
  };
  struct Caller {
    size_t pool;
    TimePoint deadline;
    bool wants_slots = false;
    SlotRequest slot_request;
  };

  World(uint32_t parallel_starts, uint32_t queue)
      : state(parallel_starts, queue), parallel(parallel_starts), queue_limit(queue) {}

  void add_pool(Sizes sizes, uint64_t charge = 0) {
    state.template_ready(state.add_pool(cat("t", pools++), sizes), charge);
    charges.push_back(charge);
  }
  void add_pool(uint32_t target, uint32_t max) { add_pool({target, target, 0, max}); }

  void limit_memory(uint64_t bytes) { state.set_memory_limit(memory_limit = bytes); }

  static void expect(bool rule, const char* name) {
    if (!rule) FAIL(name);
  }

  void apply(const Action& action) {
    if (action.kind == Kind::launch) {
      expect(machines.emplace(action.slot, Machine{action.pool, Phase::spare}).second, "a slot is used once");
    } else if (action.kind == Kind::start) {
      expect(std::exchange(machines.at(action.slot).phase, Phase::starting) == Phase::spare, "only a spare is started");
    } else if (action.kind == Kind::grant_slots) {
      const auto caller = callers.extract(action.waiter);
      expect(caller && caller.mapped().wants_slots && caller.mapped().pool == action.pool,
             "only who asks gets slots, and once");
      const SlotRequest slot_request = caller.mapped().slot_request;
      expect(action.count == slot_request.count, "a caller gets all its slots at once");
      for (SlotId slot = action.slot; slot < action.slot + action.count; ++slot)
        expect(machines.emplace(slot, Machine{action.pool, Phase::requested, slot_request.charge}).second,
               "a slot is used once");
    } else if (action.kind == Kind::prime) {
      expect(std::exchange(machines.at(action.slot).phase, Phase::priming) == Phase::starting,
             "only a new machine is primed");
    } else if (action.kind == Kind::stop) {
      expect(std::exchange(machines.at(action.slot).phase, Phase::stopping) != Phase::stopping,
             "a machine is stopped once");
      expect(!held.contains(action.slot), "a held sandbox is not stopped");
    } else {
      answer(action);
    }
  }

  void answer(const Action& action) {
    const auto caller = callers.extract(action.waiter);
    expect(!caller.empty(), "a caller is answered once");
    if (action.kind == Kind::refuse) {
      expect(action.error.code != Code::timeout || now >= caller.mapped().deadline, "no early timeout");
      return refusals.push_back(action.error);
    }
    Machine& machine = machines.at(action.slot);
    expect(ever_granted.insert(action.slot).second, "never one sandbox for two callers");
    expect(machine.pool == caller.mapped().pool && machine.phase != Phase::stopping,
           "a live sandbox of the right template");
    expect(!action.hit || machine.phase == Phase::warm, "a hit is primed");
    for (const auto& [id, other] : callers)
      expect(other.pool != machine.pool || other.wants_slots || id > action.waiter, "first come, first served");
    machine.phase = Phase::leased;
    machine.charge = charges.at(machine.pool);
    held.insert(action.slot);
  }

  void settle() {
    state.advance(now);
    while (const auto action = state.next_action()) apply(*action);
    uint32_t busy = 0;
    for (size_t pool = 0; pool < pools; ++pool) {
      std::array<uint32_t, 7> phases{};
      for (const auto& entry : machines)
        phases.at(static_cast<size_t>(entry.second.phase)) += entry.second.pool == pool ? 1 : 0;
      const PoolCounts& counts = state.counts(pool);
      expect(counts.phases == phases, "no machine is lost or invented");
      expect(
          counts.total() <= counts.sizes.max && counts.target <= counts.sizes.warm_max && counts.waiting <= queue_limit,
          "the limits hold");
      expect(
          counts.waiting == 0 || counts.in(Phase::warm) == 0 || counts.slots_awaited > 0 || memory_limit < UINT64_MAX,
          "nobody waits beside a warm sandbox for nothing");
      busy += counts.in(Phase::starting);
    }
    uint64_t charged = 0;
    for (const auto& entry : machines) charged += entry.second.charge;
    expect(charged <= memory_limit && state.free_memory() == memory_limit - charged, "the memory limit holds");
    expect(busy <= parallel, "starts are bounded");
    for (const auto& entry : callers)
      expect((entry.second.wants_slots && state.counts(entry.second.pool).in(Phase::stopping) > 0) ||
                 (state.next_wakeup() <= entry.second.deadline && entry.second.deadline > now),
             "no deadline is missed");
  }

  WaiterId acquire(size_t pool, Millis wait) {
    callers[++last_caller] = {pool, now + wait};
    state.acquire(pool, last_caller, wait, now);
    settle();
    return last_caller;
  }

  WaiterId request_slots(size_t pool, Millis wait, SlotRequest slot_request = {}) {
    callers[++last_caller] = {pool, now + wait, true, slot_request};
    state.request_slots(pool, last_caller, wait, slot_request, now);
    settle();
    return last_caller;
  }

  /// Takes a machine one step along its life.
  void step(SlotId slot) {
    switch (machines.at(slot).phase) {
      case Phase::starting:
        state.started(slot);
        break;
      case Phase::requested:
        machines.at(slot).phase = Phase::leased;
        held.insert(slot);
        state.started(slot);
        break;
      case Phase::priming:
        machines.at(slot).phase = Phase::warm;
        state.primed(slot);
        break;
      case Phase::leased:
        held.erase(slot);
        state.release(slot);
        break;
      case Phase::stopping:
        machines.erase(slot);
        state.stopped(slot);
        break;
      case Phase::warm:
      case Phase::spare:
        break;
    }
    settle();
  }

  void kill(SlotId slot) {
    held.erase(slot);
    state.failed(slot, "it crashed", now);
    settle();
  }

  void run_to_rest() {
    for (int round = 0; round < 200; ++round) {
      now = state.next_wakeup().value_or(now);
      settle();
      for (const auto& entry : std::map(machines)) step(entry.first);
    }
  }

  PoolState state;
  uint32_t parallel;
  uint32_t queue_limit;
  size_t pools = 0;
  std::vector<uint64_t> charges;
  uint64_t memory_limit = UINT64_MAX;
  TimePoint now;
  WaiterId last_caller = 0;
  std::map<SlotId, Machine> machines;
  std::map<WaiterId, Caller> callers;
  std::set<SlotId> held;
  std::set<SlotId> ever_granted;
  std::vector<Error> refusals;
};

}  // namespace sandpool::testing
