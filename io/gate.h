// Lets a number of coroutines through at a time, in the order in which they came.
#pragma once

#include <list>

#include "io/future.h"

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

}  // namespace sandpool::io
