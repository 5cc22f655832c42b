#include "io/semaphore.h"

namespace sandpool::io {

struct Semaphore::State {
  Loop& loop;
  size_t free;
  uint64_t last_ticket = 0;
  std::map<uint64_t, Promise<Permit>> waiting;
};

Semaphore::Semaphore(Loop& loop, size_t permits) : state_(std::make_shared<State>(State{loop, permits})) {}

Task<Permit> Semaphore::acquire() {
  if (state_->free > 0) {
    --state_->free;
    return Task<Permit>::ready(new_permit(state_));
  }
  const uint64_t ticket = ++state_->last_ticket;
  const Promise<Permit> turn(state_->loop, [state = state_, ticket] { state->waiting.erase(ticket); });
  state_->waiting.emplace(ticket, turn);
  return turn.task();
}

size_t Semaphore::waiting() const { return state_->waiting.size(); }

Permit Semaphore::new_permit(const std::shared_ptr<State>& state) {
  return {state.get(), [state](void* /*the same*/) {
            if (state->waiting.empty()) return void(++state->free);
            state->waiting.extract(state->waiting.begin()).mapped().set(new_permit(state));
          }};
}

}  // namespace sandpool::io
