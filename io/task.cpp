#include "io/task.h"

namespace sandpool::io {

void TaskState::cancel(const Error& why) {
  if (done || runs_to_end || cancelled) return;
  cancelled = why;
  if (const auto inner = awaited) inner->cancel(why);
  if (on_cancel) std::exchange(on_cancel, nullptr)();
}

void TaskState::wait_for(std::shared_ptr<TaskState> other, std::coroutine_handle<> self) {
  awaited = std::move(other);
  awaited->on_done = self;
  if (cancelled) awaited->cancel(*cancelled);
}

void TaskState::finish() {
  done = true;
  awaited.reset();
  on_cancel = nullptr;
  if (on_done) contain(std::exchange(on_done, nullptr));
}

Task<> sleep(Loop& loop, Millis time) {
  const Promise<> over(loop);
  Timer timer(loop);
  timer.after(time, [&] { over.set(kOk); });
  co_await over.task();
}

}  // namespace sandpool::io
