// Results that come later, so that work of many steps reads in order. All of it runs on the loop's thread.
//
// A coroutine starts at once and runs to its end, so it takes its arguments by value. g++ 12 destroys a lambda or an
// aggregate twice if it is written inside a `co_await`: name it first, unless it holds only references.
#pragma once

#include <coroutine>
#include <type_traits>

#include "io/workers.h"

namespace sandpool::io {

template <class T = std::monostate>
class Future {
 public:
  struct State {
    std::optional<Result<T>> result;
    Task next;

    void notify() {
      if (next) contain(std::exchange(next, nullptr));
    }
  };

  struct promise_type {
    std::shared_ptr<State> state = std::make_shared<State>();

    Future get_return_object() { return Future(state); }
    std::suspend_never initial_suspend() { return {}; }
    void return_value(T value) { state->result.emplace(std::move(value)); }
    void unhandled_exception() {
      try {
        throw;
      } catch (const std::exception& exception) {
        state->result.emplace(to_error(exception));
      }
    }
    std::suspend_never final_suspend() noexcept {
      state->notify();
      return {};
    }
  };

  explicit Future(std::shared_ptr<State> state) : state_(std::move(state)) {}

  // A future has one reader, who awaits it or calls `then`. Awaiting throws its error as a Failure.
  bool await_ready() const { return state_->result.has_value(); }
  void await_suspend(std::coroutine_handle<> reader) { state_->next = reader; }
  T await_resume() { return std::move(state_->result->value()); }

  /// `done` may run before this returns, and must not throw.
  void then(std::function<void(Result<T>)> done) {
    state_->next = [state = state_.get(), done = std::move(done)] { done(std::move(*state->result)); };
    if (await_ready()) state_->notify();
  }

 private:
  std::shared_ptr<State> state_;
};

/// Turns a callback into a future. Its reader goes on in a later turn of the loop.
template <class T = std::monostate>
class Promise {
 public:
  explicit Promise(Loop& loop) : loop_(loop) {}

  Future<T> future() const { return Future<T>(state_); }

  /// Once only. The first call of the callback counts. If it is destroyed without one, the future is `cancelled`.
  std::function<void(Result<T>)> callback() const {
    return [giver = std::make_shared<Giver>(loop_, state_)](Result<T> result) { giver->give(std::move(result)); };
  }

 private:
  using State = typename Future<T>::State;

  struct Giver {
    Giver(Loop& loop, std::shared_ptr<State> state) : loop(loop), state(std::move(state)) {}
    Giver(const Giver&) = delete;
    Giver& operator=(const Giver&) = delete;
    ~Giver() { give(Error{Code::cancelled, "what it waited for has ended"}); }

    void give(Result<T> result) {
      if (!state) return;
      loop.post([to = std::exchange(state, nullptr), given = std::make_shared<Result<T>>(std::move(result))] {
        to->result.emplace(std::move(*given));
        to->notify();
      });
    }

    Loop& loop;
    std::shared_ptr<State> state;
  };

  Loop& loop_;
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

inline Future<> sleep(Loop& loop, Millis time) {
  const Promise<> over(loop);
  Timer timer(loop);
  timer.after(time, [done = over.callback()] { done(kOk); });
  co_return co_await over.future();
}

/// The awaiting coroutine outlives the job, which may therefore use its variables.
inline Future<> on_worker(Workers& workers, Task job) {
  const auto state = std::make_shared<Future<>::State>();
  workers.run(std::move(job), [state](Status status) {
    state->result.emplace(std::move(status));
    state->notify();
  });
  return Future<>(state);
}

}  // namespace sandpool::io
