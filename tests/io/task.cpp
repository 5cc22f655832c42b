// Tasks and what they wait on: cancelling, gates and permits.
#include "io/gate.h"
#include "io/semaphore.h"
#include "io/workers.h"
#include "tests/support/skips.h"

namespace sandpool::testing {
namespace {

const Error kInterrupted{Code::interrupted, "stop that"};

struct Tasks {
  /// Its value, or the code of its error.
  std::string outcome_of(const io::Task<int>& task) {
    Result<int> result = io::block_on(loop, task);
    return result.ok() ? cat(result.value()) : std::string(code_name(result.error().code));
  }

  io::Task<int> one_more(io::Task<int> inner) {
    const int value = co_await inner;
    steps.push_back(value);
    co_return value + 1;
  }

  io::Task<int> with_permit(io::Semaphore& semaphore, int number, io::Task<int> work) {
    const io::Permit permit = co_await semaphore.acquire();
    steps.push_back(number);
    co_return co_await work;
  }

  io::Task<int> inside(io::Gate& gate, io::Task<int> work) {
    const auto holder = co_await gate.enter();
    co_return co_await work;
  }

  io::Task<int> to_the_end(io::Task<int> work) {
    co_await io::RunToEnd();
    co_return co_await work;
  }

  io::Task<int> sleep_after_any_outcome(io::Task<int> work) {
    try {
      co_await work;
    } catch (const Failure&) {
      steps.push_back(-1);
    }
    co_await io::sleep(loop, std::chrono::hours(1));
    co_return 0;
  }

  io::Task<int> zero_for_failure(io::Task<int> work) {
    Result<int> result = co_await work.result();
    co_return result.ok() ? result.value() : 0;
  }

  io::Loop loop = loop_or_skip();
  std::vector<int> steps;
};

TEST_CASE_METHOD(Tasks, "a task goes on in a later turn with the first value of its promise") {
  const io::Promise<int> promise(loop);
  const io::Task<int> task = one_more(one_more(promise.task()));
  promise.set(7);
  promise.set(70);
  CHECK(steps.empty());
  CHECK(outcome_of(task) == "9");
}

TEST_CASE_METHOD(Tasks, "cancelling reaches the innermost wait and drops a value that has not been taken") {
  int cancels = 0;
  const io::Promise<int> promise(loop, [&] { ++cancels; });
  const io::Task<int> task = one_more(one_more(promise.task()));
  const bool set_first = GENERATE(false, true);
  if (set_first) promise.set(7);
  task.cancel(kInterrupted);
  CHECK(cancels == (set_first ? 0 : 1));
  CHECK(!task.done());
  CHECK(outcome_of(task) == "interrupted");
  CHECK(steps.empty());
}

TEST_CASE_METHOD(Tasks, "a cancelled task cannot wait again and cannot take its cancelling for a result") {
  const io::Task<int> stubborn = sleep_after_any_outcome(io::Promise<int>(loop).task());
  const io::Task<int> lenient = zero_for_failure(io::Promise<int>(loop).task());
  stubborn.cancel(kInterrupted);
  lenient.cancel(kInterrupted);
  CHECK(outcome_of(stubborn) == "interrupted");
  CHECK(steps == std::vector{-1});
  CHECK(outcome_of(lenient) == "interrupted");
  CHECK(outcome_of(zero_for_failure(io::Task<int>::ready(kInterrupted))) == "0");
}

TEST_CASE_METHOD(Tasks, "a task that runs to its end gives its value to a caller that was cancelled") {
  const io::Promise<int> promise(loop);
  const io::Task<int> task = one_more(to_the_end(promise.task()));
  task.cancel(kInterrupted);
  promise.set(1);
  CHECK(outcome_of(task) == "2");
}

TEST_CASE_METHOD(Tasks, "a timeout cancels its task with its own message") {
  const io::Task<int> late = io::with_timeout(loop, io::Promise<int>(loop).task(), Millis(1), "too slow");
  const Result<int> result = io::block_on(loop, late);
  REQUIRE(!result.ok());
  CHECK(cat(code_name(result.error().code), ": ", result.error().message) == "timeout: too slow");
}

TEST_CASE_METHOD(Tasks, "a cancelled job is told to stop and is waited for") {
  io::Workers worker(loop, 1);
  bool ended = false;
  const io::Task<int> task = one_more(worker.run([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) std::this_thread::yield();
    ended = true;
    return 1;
  }));
  task.cancel(kInterrupted);
  CHECK(outcome_of(task) == "interrupted");
  CHECK(ended);
}

TEST_CASE_METHOD(Tasks, "a semaphore keeps its order and loses no permit to a waiter that is cancelled") {
  io::Semaphore semaphore(loop, 1);
  const io::Promise<int> first(loop);
  std::vector<io::Task<int>> tasks{with_permit(semaphore, 0, first.task())};
  for (int i = 1; i < 5; ++i) tasks.push_back(with_permit(semaphore, i, io::Task<int>::ready(i)));
  tasks[2].cancel(kInterrupted);
  CHECK(semaphore.waiting() == 3);
  first.set(0);
  CHECK(outcome_of(tasks[0]) == "0");
  tasks[1].cancel(kInterrupted);  // it has been given the permit, but has not gone on yet
  CHECK(outcome_of(tasks[4]) == "4");
  CHECK(steps == std::vector{0, 3, 4});
  CHECK(semaphore.acquire().done());
}

TEST_CASE_METHOD(Tasks, "a gate that closes refuses new tasks and cancels the others and waits for all") {
  io::Gate gate(loop);
  const io::Promise<int> slow(loop);
  const io::Task<int> waiting = inside(gate, io::Promise<int>(loop).task());
  gate.spawn(to_the_end(slow.task()));
  const io::Task<> closed = gate.close(kInterrupted);
  CHECK(outcome_of(waiting) == "interrupted");
  CHECK(outcome_of(inside(gate, io::Task<int>::ready(1))) == "interrupted");
  io::block_on(loop, io::sleep(loop, Millis(1))).value();
  CHECK(!closed.done());
  slow.set(1);
  CHECK(io::block_on(loop, closed).ok());
}

TEST_CASE_METHOD(Tasks, "a shielded task goes on when its caller leaves") {
  io::Gate gate(loop);
  const io::Promise<> promise(loop);
  const io::Task<> caller = gate.shield(promise.task());
  caller.cancel(kInterrupted);
  CHECK(!io::block_on(loop, caller).ok());
  promise.set(kOk);
  CHECK(io::block_on(loop, promise.task()).ok());
}

}  // namespace
}  // namespace sandpool::testing
