// Which waiting callers there is memory for.
#include "tests/pool/world.h"

namespace sandpool::testing {
namespace {

TEST_CASE("memory goes to callers in their order whatever their templates") {
  World world(4, 8);
  world.limit_memory(100);
  world.add_pool({2, 2, 0, 8}, 30);
  world.add_pool({1, 1, 0, 8}, 80);
  world.run_to_rest();
  world.acquire(0, Millis(0));
  const SlotId small = *world.held.begin();
  const WaiterId large = world.acquire(1, Millis(1000));
  const WaiterId later = world.acquire(0, Millis(1000));
  CHECK(world.callers.size() == 2);  // though each has a warm sandbox, and the later would fit
  world.step(small);
  world.step(small);
  CHECK_FALSE(world.callers.contains(large));
  CHECK(world.callers.contains(later));
  world.now += Millis(1000);
  world.settle();
  CHECK_THAT(world.refusals.at(0).message, Contains("limits.memory"));
}

TEST_CASE("a caller who waits for its template's max holds no memory back from another template") {
  World world(4, 8);
  world.limit_memory(100);
  world.add_pool({1, 1, 0, 1}, 40);
  world.add_pool({1, 1, 0, 1}, 40);
  world.run_to_rest();
  for (int i = 0; i < 4; ++i) world.acquire(0, Millis(1000));
  CHECK_FALSE(world.callers.contains(world.acquire(1, Millis(1000))));
  CHECK(world.held.size() == 2);
}

TEST_CASE("memory for one sandbox serves some caller whichever owners wait") {
  Dice dice(GENERATE(range(0, 20)));
  PoolState state(2, 64);
  state.set_memory_limit(10);
  for (const char* name : {"a", "b"}) state.template_ready(state.add_pool(name, {.max = 64}), 10);
  WaiterId callers = 0;
  while (callers < 12) {
    const Owner owner{static_cast<uint32_t>(dice.below(3))};
    const size_t pool = dice.below(2);
    dice.below(3) == 0 ? state.request_slots(pool, ++callers, kLongestDuration, {.charge = 10}, {}, owner)
                       : state.acquire(pool, ++callers, kLongestDuration, {}, owner);
  }
  WaiterId served = 0;
  for (state.advance({}); const auto action = state.next_action(); state.advance({})) {
    if (action->kind == Kind::start) state.started(action->slot);
    if (action->kind == Kind::stop) state.stopped(action->slot);
    if (action->kind != Kind::grant && action->kind != Kind::grant_slots) continue;
    ++served;
    state.release(action->slot);
  }
  CHECK(served == callers);
}

TEST_CASE("what cannot fit beside the caller's own machine is refused at once") {
  World world(4, 8);
  world.limit_memory(100);
  world.add_pool({1, 1, 0, 8}, 40);
  world.run_to_rest();
  world.acquire(0, Millis(0));
  const SlotId own = *world.held.begin();
  world.request_slots(0, Millis(1000), {.count = 2, .charge = 40, .beside = own});
  world.request_slots(0, Millis(1000), {.charge = 110, .replaces = own});
  REQUIRE(world.refusals.size() == 2);
  for (const Error& refusal : world.refusals) CHECK(refusal.code == Code::too_large);
}

}  // namespace
}  // namespace sandpool::testing
