#include "sandboxes/life.h"

#include <array>

namespace sandpool::sandboxes {
namespace {

struct Row {
  State from;
  Event event;
  Change change;
};

constexpr Change kEnds{State::ended};
constexpr Change kEndsWithItsCopy{.to = State::ended, .erases_copy = true};
constexpr Change kIsLost{.to = State::ended, .is_loss = true};

constexpr auto kLife = std::to_array<Row>({
    {State::running, Event::paused, {State::paused}},
    {State::running, Event::rolled_back, {State::running}},
    {State::running, Event::machine_lost, kIsLost},
    {State::running, Event::released, kEnds},

    {State::paused, Event::resumed, {State::running}},
    {State::paused, Event::stored, {State::saved}},
    {State::paused, Event::rolled_back, {State::running}},
    {State::paused, Event::machine_lost, kIsLost},
    {State::paused, Event::released, kEnds},

    {State::saved, Event::copy_gone, {State::paused}},
    {State::saved, Event::unloaded, {State::on_disk}},
    {State::saved, Event::woken, {State::running}},
    {State::saved, Event::machine_lost, {State::on_disk}},
    {State::saved, Event::released, kEndsWithItsCopy},
    {State::saved, Event::left_on_disk, kEnds},

    {State::on_disk, Event::copy_gone, kIsLost},
    {State::on_disk, Event::unloaded, {State::on_disk}},
    {State::on_disk, Event::woken, {State::running}},
    {State::on_disk, Event::released, kEndsWithItsCopy},
    {State::on_disk, Event::left_on_disk, kEnds},
});

}  // namespace

std::optional<Change> change_for(State from, Event event) {
  for (const Row& row : kLife) {
    if (row.from == from && row.event == event) return row.change;
  }
  return {};
}

}  // namespace sandpool::sandboxes
