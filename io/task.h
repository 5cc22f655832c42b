// The one way to wait: a coroutine that returns a Task. All of this runs on the loop's thread.
//
// A task starts at once, and may outlive its caller's variables, so it takes its arguments by value unless the caller
// awaits it. It ends with a value or with a Failure.
//
// Cancelling a task ends the wait that it is in, and every later one, by throwing the reason there. That happens in a
// later turn of the loop, never inside `cancel`. Two waits are not cut short: that for a worker's job, which throws
// when the job has ended, and that for a task that runs to its end, which gives its value. A task that has nothing left
// to wait for still returns its value.
//
// g++ 12 destroys a lambda or an aggregate twice if it is written inside a `co_await`. Give it a name first, unless it
// holds only references.
#pragma once

#include <coroutine>
#include <type_traits>
#include <vector>

#include "core/error.h"
#include "io/loop.h"

namespace sandpool::io {

/// What a task's handles, its coroutine and its awaiter share. Only this folder uses it.
struct TaskState {
  bool done = false;
  bool runs_to_end = false;
  std::optional<Error> cancelled;
  std::shared_ptr<TaskState> awaited;
  Callback on_cancel;
  Callback on_done;

  void cancel(const Error& why);
  void wait_for(std::shared_ptr<TaskState> other, std::coroutine_handle<> self);
  void finish();
};

template <class T>
using ValueOf = std::conditional_t<std::is_void_v<T>, std::monostate, T>;

template <class T>
struct TaskStateOf : TaskState {
  std::optional<Result<ValueOf<T>>> result;

  /// For a wait that is not a coroutine. If it was cancelled meanwhile, its value is dropped.
  void finish_wait() {
    if (cancelled) result.emplace(*cancelled);
    finish();
  }
};

template <class T>
struct TaskReturn {
  std::shared_ptr<TaskStateOf<T>> state = std::make_shared<TaskStateOf<T>>();
  void return_value(T value) { state->result.emplace(std::move(value)); }
};

template <>
struct TaskReturn<void> {
  std::shared_ptr<TaskStateOf<void>> state = std::make_shared<TaskStateOf<void>>();
  void return_void() { state->result.emplace(kOk); }
};

/// A handle. Any copy can cancel the task, but only one may await it.
template <class T = void>
class [[nodiscard]] Task {
 public:
  struct promise_type : TaskReturn<T> {
    /// The coroutine's arguments are destroyed before its awaiter goes on.
    struct End : std::suspend_always {
      void await_suspend(std::coroutine_handle<promise_type> self) noexcept {
        const auto state = std::move(self.promise().state);
        self.destroy();
        state->finish();
      }
    };

    Task get_return_object() { return Task(this->state); }
    std::suspend_never initial_suspend() { return {}; }
    End final_suspend() noexcept { return {}; }
    void unhandled_exception() { this->state->result.emplace(current_error()); }
  };

  explicit Task(std::shared_ptr<TaskStateOf<T>> state) : state_(std::move(state)) {}

  /// One that has ended already.
  static Task ready(Result<ValueOf<T>> result) {
    Task task(std::make_shared<TaskStateOf<T>>());
    task.state_->result.emplace(std::move(result));
    task.state_->done = true;
    return task;
  }

  bool done() const { return state_->done; }
  bool cancelled() const { return state_->cancelled.has_value(); }
  /// Once it is done.
  Result<ValueOf<T>> take_result() const { return std::move(state_->result.value()); }
  void cancel(const Error& why) const { state_->cancel(why); }

  /// Await this to get a failure as a value. It still throws if the awaiting task has itself been cancelled.
  auto result() const { return ResultAwaiter(state_); }

  bool await_ready() const { return state_->done; }
  template <class Promise>
  void await_suspend(std::coroutine_handle<Promise> self) const {
    self.promise().state->wait_for(state_, self);
  }
  T await_resume() const { return static_cast<T>(std::move(state_->result->value())); }

 private:
  friend class Gate;

  class ResultAwaiter : public std::suspend_always {
   public:
    explicit ResultAwaiter(std::shared_ptr<TaskStateOf<T>> state) : state_(std::move(state)) {}

    template <class Promise>
    bool await_suspend(std::coroutine_handle<Promise> self) {
      awaiting_ = self.promise().state.get();
      if (!state_->done) awaiting_->wait_for(state_, self);
      return !state_->done;
    }
    Result<ValueOf<T>> await_resume() {
      if (!state_->result->ok() && awaiting_->cancelled) throw Failure(*awaiting_->cancelled);
      return std::move(*state_->result);
    }

   private:
    std::shared_ptr<TaskStateOf<T>> state_;
    TaskState* awaiting_ = nullptr;
  };

  static Error current_error() {
    try {
      throw;
    } catch (const std::exception& exception) {
      return to_error(exception);
    }
  }

  std::shared_ptr<TaskStateOf<T>> state_;
};

/// After `co_await RunToEnd()`, the task ignores all cancelling. It is for changes that must not stop halfway.
struct RunToEnd : std::suspend_always {
  template <class Promise>
  bool await_suspend(std::coroutine_handle<Promise> self) const {
    self.promise().state->runs_to_end = true;
    self.promise().state->cancelled.reset();
    return false;
  }
};

/// Lets a task wait for an event. Copies stand for the same promise.
template <class T = void>
class Promise {
 public:
  /// `on_cancel` runs at once if the task is cancelled before `set`.
  explicit Promise(Loop& loop, Callback on_cancel = {}) : loop_(&loop) {
    state_->on_cancel = [&loop, state = std::weak_ptr(state_), on_cancel = std::move(on_cancel)] {
      const auto waiting = state.lock();
      if (waiting->result) return;
      deliver(loop, waiting, *waiting->cancelled);
      if (on_cancel) on_cancel();
    };
  }

  Task<T> task() const { return Task<T>(state_); }

  /// Only the first call counts. The task goes on in a later turn of the loop.
  void set(Result<ValueOf<T>> result) const {
    if (!state_->result) deliver(*loop_, state_, std::move(result));
  }

 private:
  static void deliver(Loop& loop, const std::shared_ptr<TaskStateOf<T>>& state, Result<ValueOf<T>> result) {
    state->result.emplace(std::move(result));
    loop.post([state] { state->finish_wait(); });
  }

  Loop* loop_;
  std::shared_ptr<TaskStateOf<T>> state_ = std::make_shared<TaskStateOf<T>>();
};

/// Lets any number of tasks wait for the same event.
template <class T = void>
class Condition {
 public:
  explicit Condition(Loop& loop) : loop_(loop) {}

  Task<T> wait() { return waiters_.emplace_back(loop_).task(); }
  size_t waiting() const { return waiters_.size(); }
  void notify_all(const Result<ValueOf<T>>& result) {
    for (const Promise<T>& waiter : std::exchange(waiters_, {})) waiter.set(result);
  }

 private:
  Loop& loop_;
  std::vector<Promise<T>> waiters_;
};

Task<> sleep(Loop& loop, Millis time);

/// Cancels the task after `limit`, with the code `timeout` and that message.
template <class T>
Task<T> with_timeout(Loop& loop, Task<T> task, Millis limit, std::string message) {
  Timer timer(loop);
  timer.after(limit, [&] { task.cancel({Code::timeout, message}); });
  co_return co_await task;
}

/// For a thread that may block: runs its own loop until the task has ended.
template <class T>
Result<ValueOf<T>> block_on(Loop& loop, const Task<T>& task) {
  loop.run_until([&] { return task.done(); });
  return task.take_result();
}

}  // namespace sandpool::io
