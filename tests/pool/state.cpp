// The pool's state machine, on a fake clock with fake machines.
#include "tests/pool/world.h"

namespace sandpool::testing {
namespace {

void random_event(World& world, Dice& dice) {
  const auto any = [&](const auto& map) {
    return std::next(map.begin(), static_cast<long>(dice.below(map.size())))->first;
  };
  const size_t choice = dice.below(20);
  if (choice < 1) {
    world.request_slots(dice.below(world.pools), Millis(dice.below(500)),
                        {static_cast<uint32_t>(1 + dice.below(3)), dice.below(40)});
  } else if (choice < 4) {
    world.acquire(dice.below(world.pools), Millis(dice.below(3) * dice.below(500)));
  } else if (choice < 5 && !world.callers.empty()) {
    world.state.cancel(world.callers.extract(any(world.callers)).key());
  } else if (choice < 6 && !world.machines.empty()) {
    world.kill(any(world.machines));
  } else if (choice < 17 && !world.machines.empty()) {
    world.step(any(world.machines));
  } else if (choice < 18) {
    world.state.measured(dice.below(world.pools), Millis(dice.below(1000)), 1 + dice.below(30));
    world.state.set_memory_for_reserves(dice.below(200));
  } else {
    world.now += Millis(dice.below(100));
  }
  world.settle();
}

TEST_CASE("the pool keeps its promises under seeded random schedules") {
  const int seed = GENERATE(range(0, 150));
  CAPTURE(seed);
  Dice dice(seed);
  World world(1 + dice.below(4), dice.below(8));
  for (size_t left = 1 + dice.below(3); left > 0; --left) {
    const uint32_t max = 1 + dice.below(6);
    const uint32_t warm = dice.below(max + 1);
    world.add_pool({warm, static_cast<uint32_t>(warm + dice.below(max - warm + 1)),
                    static_cast<uint32_t>(dice.below(3)), max, Millis(2000)},
                   dice.below(40));
  }
  if (seed % 2 == 0) world.limit_memory(30 + dice.below(100));
  const bool shuts_down = seed % 3 == 0;
  for (int i = 0; i < 600; ++i) {
    if (shuts_down && i == 550) {
      world.state.shut_down();
      world.settle();
    }
    random_event(world, dice);
  }
  world.state.set_memory_for_reserves(UINT64_MAX);
  world.run_to_rest();
  CHECK(world.callers.empty());
  for (size_t pool = 0; pool < world.pools; ++pool) {
    const PoolCounts& counts = world.state.counts(pool);
    CHECK(counts.in(Phase::warm) == (shuts_down ? 0 : counts.sizes.warm));
    CHECK(counts.total() == (shuts_down ? 0 : std::min(counts.sizes.warm + counts.sizes.spare, counts.sizes.max)));
  }
}

TEST_CASE("a request for slots takes its room from the reserve and waits for none that it has") {
  World world(1, 4);
  world.add_pool(2, 2);
  world.run_to_rest();
  world.request_slots(0, Millis(0));
  REQUIRE(world.machines.at(1).phase == Phase::stopping);
  world.step(1);
  CHECK(world.machines.at(3).phase == Phase::requested);
  CHECK(world.machines.at(2).phase == Phase::warm);
  world.acquire(0, Millis(0));
  world.request_slots(0, Millis(0));
  CHECK(world.refusals.at(0).code == Code::timeout);
}

TEST_CASE("a later caller cannot take the room that requests for slots wait for") {
  World world(2, 4);
  world.add_pool(3, 3);
  world.run_to_rest();
  for (int i = 0; i < 3; ++i) world.request_slots(0, Millis(0));
  world.acquire(0, Millis(1000));
  for (const SlotId slot : {1, 2, 3}) world.step(slot);
  CHECK(world.state.counts(0).in(Phase::requested) == 3);
  CHECK(world.state.counts(0).waiting == 1);
}

TEST_CASE("a retired pool empties and gives up its index") {
  World world(2, 4);
  world.add_pool({2, 2, 1, 4});
  world.run_to_rest();
  world.acquire(0, Millis(0));
  world.state.retire(0, {});
  world.settle();
  CHECK(world.held.size() == 1);
  world.run_to_rest();
  CHECK(world.machines.empty());
  CHECK(world.state.add_pool("next", {}) == 0);
}

TEST_CASE("failed starts back off and a success resets the delay") {
  World world(1, 1);
  world.add_pool(1, 1);
  world.settle();
  const auto fail_once = [&] {
    const SlotId slot = world.machines.begin()->first;
    world.kill(slot);
    world.step(slot);
    CHECK(world.machines.empty());
    const Millis delay = elapsed(world.now, world.state.next_wakeup().value());
    world.now += delay;
    world.settle();
    return delay.count();
  };
  for (const int expected : {100, 200, 400, 800, 1600, 3200, 6400, 10'000, 10'000}) CHECK(fail_once() == expected);
  world.run_to_rest();
  CHECK(fail_once() == 100);
}

TEST_CASE("a refusal states the counts and the last failure") {
  World world(1, 1);
  world.add_pool(0, 1);
  world.acquire(0, Millis(50));
  world.kill(1);
  world.acquire(0, Millis(50));
  world.now += Millis(50);
  world.settle();
  REQUIRE(world.refusals.size() == 2);
  CHECK(world.refusals[0].code == Code::overloaded);
  CHECK(world.refusals[1].code == Code::timeout);
  CHECK_THAT(world.refusals[1].message,
             Contains("0 leased, 1 stopping and 0 waiting, with a max of 1") && Contains("it crashed"));
}

TEST_CASE("a waiting caller comes before the reserve of another template") {
  World world(1, 4);
  world.add_pool(4, 4);
  world.add_pool(0, 4);
  world.settle();
  world.acquire(1, Millis(1000));
  world.step(1);
  CHECK(world.machines.at(2).pool == 1);
  world.step(2);
  CHECK(world.held.contains(2));  // with no priming
}

TEST_CASE("a caller does not wait for a machine that is being primed") {
  World world(1, 4);
  world.add_pool(2, 4);
  world.settle();
  world.step(1);
  CHECK(world.machines.size() == 1);  // the reserve does wait
  world.acquire(0, Millis(1000));
  world.step(2);
  CHECK(world.held.contains(2));
  CHECK(world.machines.at(1).phase == Phase::priming);
}

TEST_CASE("refill waits briefly after a hit unless the reserve is used up") {
  World world(4, 4);
  world.add_pool(2, 8);
  world.run_to_rest();
  world.acquire(0, Millis(0));
  CHECK(world.state.counts(0).on_the_way() == 0);
  CHECK(world.state.next_wakeup() == world.now + PoolState::kRefillDelay);
  world.acquire(0, Millis(0));
  CHECK(world.state.counts(0).on_the_way() == 2);
}

TEST_CASE("the reserve grows to what came within one refill time and shrinks when it is quiet") {
  World world(2, 16);
  world.add_pool({1, 6, 0, 32, Millis(60'000)});
  world.state.measured(0, Millis(1000), 0);
  const auto arrive = [&](int callers, Millis gap) {
    for (int i = 0; i < callers; ++i) {
      world.now += gap;
      world.acquire(0, Millis(0));
    }
    return world.state.counts(0).target;
  };
  CHECK(arrive(10, Millis(2000)) == 1);
  CHECK(arrive(10, Millis(400)) == 3);
  CHECK(arrive(20, Millis(0)) == 6);
  for (int round = 0; round < 20; ++round) {
    for (const auto& entry : std::map(world.machines)) world.step(entry.first);
  }
  CHECK(world.state.counts(0).in(Phase::warm) == 6);
  CHECK(arrive(1, Millis(59'000)) == 6);
  world.run_to_rest();
  CHECK(world.machines.size() == 1);
}

TEST_CASE("reserves stay within the memory budget and callers are still served") {
  World world(4, 16);
  world.add_pool({2, 8, 0, 32});
  world.add_pool({2, 8, 0, 32});
  for (const size_t pool : {0, 1}) world.state.measured(pool, Millis(1000), 30);
  world.state.set_memory_for_reserves(160);
  for (int i = 0; i < 8; ++i) world.acquire(0, Millis(0));
  CHECK(world.state.counts(0).target == 3);
  CHECK(world.state.counts(1).target == 2);
  world.state.set_memory_for_reserves(0);
  world.run_to_rest();
  CHECK(world.machines.empty());
  world.acquire(1, Millis(1000));
  world.step(world.machines.begin()->first);
  CHECK(world.held.size() == 1);
}

TEST_CASE("a caller gets the spare and the next is launched once it is served") {
  World world(2, 4);
  world.add_pool({0, 0, 1, 2});
  world.settle();
  world.acquire(0, Millis(1000));
  CHECK(world.machines.size() == 1);
  world.step(1);
  CHECK(world.held.contains(1));
  CHECK(world.machines.at(2).phase == Phase::spare);
}

TEST_CASE("owners take turns however many callers each has") {
  Dice dice(GENERATE(range(0, 20)));
  PoolState state(1, 12);
  state.template_ready(state.add_pool("t", {0, 0, 0, 1}));
  std::map<WaiterId, uint32_t> waiting;
  std::map<uint32_t, std::map<uint32_t, int>> passed_by;  // since each owner was last served or had no caller
  const auto count = [&](uint32_t uid) {
    return std::ranges::count(waiting, uid, [](auto& one) { return one.second; });
  };
  size_t served = 0;
  for (WaiterId id = 1; id < 600; ++id) {
    const uint32_t uid = dice.below(3) > 0 ? 0 : 1 + dice.below(3);
    if (count(uid) == 0) passed_by.erase(uid);
    waiting[id] = uid;
    state.acquire(0, id, kLongestDuration, {}, {uid});
    if (dice.below(3) == 0) state.advance({});
    while (const auto action = state.next_action()) {
      if (action->kind == Kind::start) state.started(action->slot);
      if (action->kind == Kind::stop) state.stopped(action->slot);
      if (action->waiter == 0) continue;
      const uint32_t owner = waiting.extract(action->waiter).mapped();
      if (action->kind == Kind::refuse) {
        REQUIRE(count(owner) >= 2);  // a share of the queue is 12 / 4
        continue;
      }
      ++served;
      for (const auto& [earlier, its] : waiting) REQUIRE((its != owner || earlier > action->waiter));
      for (uint32_t other = 0; other < 4; ++other)
        REQUIRE((other == owner || count(other) == 0 || ++passed_by[other][owner] <= 2));
      passed_by.erase(owner);
      state.release(action->slot);
    }
  }
  CHECK(served > 100);
}

/// Carries out what is due, and returns the machines that are then left priming.
std::vector<SlotId> restore_all(PoolState& state) {
  std::vector<SlotId> priming;
  for (state.advance({}); const auto action = state.next_action(); state.advance({})) {
    if (action->kind == Kind::start) state.started(action->slot);
    if (action->kind == Kind::prime) priming.push_back(action->slot);
    if (action->kind == Kind::stop) state.stopped(action->slot);
  }
  return priming;
}

TEST_CASE("a client's slow priming holds up only its own pool") {
  PoolState state(2, 8);
  state.template_ready(state.add_pool("slow", {.warm = 8, .warm_max = 8, .max = 8, .of_client = true}));
  CHECK(restore_all(state).size() == 2);
  state.template_ready(state.add_pool("other", {.warm = 1, .warm_max = 1, .max = 8, .of_client = true}));
  state.template_ready(state.add_pool("default", {.warm = 1, .warm_max = 1, .max = 8}));
  restore_all(state);
  CHECK(cat(state.counts(0).total(), state.counts(1).total(), state.counts(2).total()) == "211");
}

TEST_CASE("a new version stops what is not leased and keeps its callers") {
  PoolState state(2, 8);
  state.template_ready(state.add_pool("t", {.warm = 2, .warm_max = 2, .max = 4}));
  for (const SlotId slot : restore_all(state)) state.primed(slot);
  const SlotId held = state.take_warm(0, {}).value_or(0);
  state.template_ready(0);
  CHECK(state.phase(held) == Phase::leased);
  CHECK_FALSE(state.take_warm(0, {}));
  state.acquire(0, 1, Millis(1000), {});
  state.template_failed(0, {Code::template_failed, "a later one"});
  restore_all(state);
  CHECK(state.counts(0).in(Phase::leased) == 2);
}

}  // namespace
}  // namespace sandpool::testing
