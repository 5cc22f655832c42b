// Keeps track of the tasks that work on one object, so that it can refuse new ones, cancel the rest and outlive them.
#pragma once

#include "io/task.h"

namespace sandpool::io {

class Gate {
  struct State;

 public:
  /// Its task is inside the gate until this is destroyed.
  using Holder = std::shared_ptr<void>;

  explicit Gate(Loop& loop);
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  /// Cancels what is still inside. Those tasks end later, and must not touch their object on the way out.
  ~Gate();

  /// `co_await` this at the start of a task. It never waits. It gives a Holder, or throws the reason for closing.
  auto enter() { return Entry(*this); }

  /// Takes over a task that nobody awaits. Its failure is dropped, unless that is a fault of sandpool's own.
  template <class T>
  void spawn(const Task<T>& task) {
    task.state_->on_done = [holder = hold(task.state_), state = task.state_.get()] {
      if (!state->result->ok()) report(state->result->error());
    };
    if (task.done()) task.state_->finish();
  }

  /// Takes over a task as `spawn` does. Cancelling the result only ends the wait for it.
  Task<> shield(const Task<>& task);

  /// Refuses new tasks, and cancels those inside. Only the first reason counts.
  void cancel(const Error& why);
  /// Likewise, and waits until all have left.
  Task<> close(Error why);
  /// The reason, after either of those.
  const std::optional<Error>& closed() const;

 private:
  class Entry : public std::suspend_always {
   public:
    explicit Entry(Gate& gate) : gate_(gate) {}

    template <class Promise>
    bool await_suspend(std::coroutine_handle<Promise> self) {
      task_ = self.promise().state;
      return false;
    }
    Holder await_resume() {
      if (gate_.closed()) throw Failure(*gate_.closed());
      return gate_.hold(task_);
    }

   private:
    Gate& gate_;
    std::shared_ptr<TaskState> task_;
  };

  static void report(const Error& error);
  Holder hold(const std::shared_ptr<TaskState>& task);

  std::shared_ptr<State> state_;
};

}  // namespace sandpool::io
