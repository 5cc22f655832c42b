#include "io/gate.h"

#include <list>

namespace sandpool::io {

struct Gate::State {
  Loop& loop;
  std::list<std::weak_ptr<TaskState>> inside;
  std::optional<Error> closed;
  Condition<> emptied{loop};
};

Gate::Gate(Loop& loop) : state_(std::make_shared<State>(State{loop})) {}

Gate::~Gate() {
  if (!state_->inside.empty()) cancel({Code::cancelled, "what it worked on has ended"});
}

Gate::Holder Gate::hold(const std::shared_ptr<TaskState>& task) {
  if (state_->closed) task->cancel(*state_->closed);
  const auto entry = state_->inside.insert(state_->inside.end(), task);
  return {nullptr, [state = state_, entry](void* /*none*/) {
            state->inside.erase(entry);
            if (state->inside.empty()) state->emptied.notify_all(kOk);
          }};
}

void Gate::report(const Error& error) {
  if (error.code == Code::internal) throw Failure(error);
}

// The waiter goes on in the same turn as the task ends, so that nothing can come between the two.
Task<> Gate::shield(const Task<>& task) {
  if (task.done()) return task;
  const Promise<> ended(state_->loop);
  const auto waiter = ended.task().state_;
  task.state_->on_done = [holder = hold(task.state_), state = task.state_.get(), waiter] {
    if (waiter->result) return;
    waiter->result = state->result;
    waiter->finish();
  };
  return ended.task();
}

void Gate::cancel(const Error& why) {
  if (state_->closed) return;
  state_->closed = why;
  for (const std::weak_ptr<TaskState>& task : std::vector(state_->inside.begin(), state_->inside.end())) {
    if (const auto live = task.lock()) live->cancel(why);
  }
}

Task<> Gate::close(Error why) {
  co_await RunToEnd();
  cancel(why);
  while (!state_->inside.empty()) co_await state_->emptied.wait();
}

const std::optional<Error>& Gate::closed() const { return state_->closed; }

}  // namespace sandpool::io
