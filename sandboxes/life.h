// The states of a sandbox and the changes between them, as a table. It does no I/O.
//
//   running <-> paused <-> saved -> on_disk        Any of them can end.
//      ^----------------------'--------'           A new machine replaces the saved copy.
//
// A sandbox never runs while the store has a copy of it, or a crash could bring back its past.
#pragma once

#include <optional>

namespace sandpool::sandboxes {

enum class State {
  running,
  paused,
  saved,    ///< It is paused, and the store has a copy of it as it is now.
  on_disk,  ///< It has that copy, and no machine.
  ended,
};

enum class Event {
  paused,
  resumed,
  stored,        ///< Its copy is being written. From now on, its end must follow that into the store.
  copy_gone,     ///< That failed, or the copy has been deleted.
  unloaded,      ///< It gives up its machine.
  rolled_back,   ///< It has a new machine, which is running.
  woken,         ///< Likewise, and its copy has been deleted.
  machine_lost,  ///< Its machine has died.
  released,      ///< By its owner, its time to live, its connection's end or the daemon's.
  left_on_disk,  ///< The daemon ends, and the next one will find its copy.
};

struct Change {
  State to;
  bool erases_copy = false;
  bool is_loss = false;  ///< It ends, and nobody asked for that.
};

/// None if that cannot happen in this state.
std::optional<Change> change_for(State from, Event event);

constexpr bool has_machine(State state) { return state != State::on_disk && state != State::ended; }
constexpr bool has_copy(State state) { return state == State::saved || state == State::on_disk; }

}  // namespace sandpool::sandboxes
