// The table of a sandbox's states, against a model of what is true of its guest, its machine and the store.
#include "sandboxes/life.h"

#include <map>
#include <set>

#include "tests/support/checks.h"

namespace sandpool::testing {
namespace {

using sandboxes::Event;
using sandboxes::State;

constexpr size_t kEvents = static_cast<size_t>(Event::left_on_disk) + 1;

/// It knows nothing of the states: only what each event needs, and what it does.
struct SandboxFacts {
  bool live = true;
  bool machine = true;
  bool runs = true;
  bool copy = false;

  bool allows(Event event) const {
    const std::map<Event, bool> allowed{{Event::paused, runs},
                                        {Event::resumed, machine && !runs && !copy},
                                        {Event::stored, machine && !runs && !copy},
                                        {Event::copy_gone, copy},
                                        {Event::unloaded, copy},
                                        {Event::rolled_back, !copy},
                                        {Event::woken, copy},
                                        {Event::machine_lost, machine},
                                        {Event::released, true},
                                        {Event::left_on_disk, copy}};
    return live && allowed.at(event);
  }

  void follow(Event event) {
    const bool ends = event == Event::released || event == Event::left_on_disk;
    if (event == Event::rolled_back || event == Event::woken) machine = runs = true;
    if (event == Event::resumed || event == Event::paused) runs = event == Event::resumed;
    if (event == Event::unloaded || event == Event::machine_lost || ends) machine = runs = false;
    if (event == Event::stored) copy = true;
    if (event == Event::copy_gone || event == Event::woken) copy = false;
    live = !ends && (machine || copy);
  }
};

/// Tries each event, and goes on from each that is allowed.
void explore(State state, const SandboxFacts& before, int depth, std::set<std::pair<State, Event>>& seen) {
  for (size_t number = 0; depth > 0 && number < kEvents; ++number) {
    const auto event = static_cast<Event>(number);
    CAPTURE(state, event);
    const auto change = sandboxes::change_for(state, event);
    REQUIRE(change.has_value() == before.allows(event));
    if (!change) continue;
    seen.emplace(state, event);
    SandboxFacts after = before;
    after.follow(event);
    after.copy = after.copy && !change->erases_copy;
    REQUIRE((change->to == State::ended) == !after.live);
    REQUIRE((change->to == State::running) == after.runs);
    REQUIRE(sandboxes::has_machine(change->to) == after.machine);
    // The store has a copy exactly while the state says so, unless that is left for the next daemon.
    REQUIRE(after.copy == (sandboxes::has_copy(change->to) || event == Event::left_on_disk));
    REQUIRE(!(after.runs && after.copy));
    REQUIRE(change->is_loss == (!after.live && event != Event::released && event != Event::left_on_disk));
    explore(change->to, after, depth - 1, seen);
  }
}

TEST_CASE("in every life of a sandbox the state tells the truth and no copy outlasts it or its next run") {
  std::set<std::pair<State, Event>> seen;
  explore(State::running, {}, 7, seen);
  explore(State::on_disk, {.machine = false, .runs = false, .copy = true}, 7, seen);
  CHECK(seen.size() == 20);
}

}  // namespace
}  // namespace sandpool::testing
