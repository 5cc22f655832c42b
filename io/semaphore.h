// Lets a number of coroutines through at a time, in the order in which they came.
#pragma once

#include <list>
#include <map>

#include "io/task.h"

namespace sandpool::io {

class Gate {
 public:
  /// The place is free again when the last copy is destroyed. It may outlive the gate.
  using Permit = std::shared_ptr<void>;

  Gate(Loop& loop, size_t places) : state_(std::make_shared<State>(State{loop, places})) {}

  Future<Permit> enter() {
    if (state_->free > 0) {
      --state_->free;
    } else {
      const Promise<> turn(state_->loop);
      const std::shared_ptr<State> state = state_;
      state->waiting.push_back(turn.callback());
      co_await turn.future();
      co_return permit(state);
    }
    co_return permit(state_);
  }

  size_t waiting() const { return state_->waiting.size(); }

 private:
  struct State {
    Loop& loop;
    size_t free;
    std::list<std::function<void(Status)>> waiting;
  };

  static Permit permit(const std::shared_ptr<State>& state) {
    return Permit(state.get(), [state](void* /*the same*/) {
      if (state->waiting.empty()) return void(++state->free);
      state->waiting.front()(kOk);
      state->waiting.pop_front();
    });
  }

  std::shared_ptr<State> state_;
};

/// Places of which no one key may hold more than half.
template <class Key>
class SharedGate {
 public:
  SharedGate(Loop& loop, size_t places) : loop_(loop), share_(places / 2), all_(loop, places) {}

  Future<Gate::Permit> enter(Key key) {
    std::erase_if(shares_, [](const auto& entry) { return entry.second.expired(); });
    const auto held = std::make_shared<Held>();
    held->gate = shares_[key].lock();
    if (!held->gate) shares_[key] = held->gate = std::make_shared<Gate>(loop_, share_);
    held->share = co_await held->gate->enter();
    held->place = co_await all_.enter();
    co_return held;
  }

 private:
  struct Held {
    std::shared_ptr<Gate> gate;
    Gate::Permit share;
    Gate::Permit place;
  };

  Loop& loop_;
  size_t share_;
  Gate all_;
  std::map<Key, std::weak_ptr<Gate>> shares_;
};

}  // namespace sandpool::io
