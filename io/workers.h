// Threads for work that would block the loop.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

#include "io/task.h"

namespace sandpool::io {

/// In place of the default constructor, of which g++ 12 wrongly warns wherever it is inlined.
std::stop_source new_stop_source();

/// The kernel ties a child's death signal to the thread that started it, so children die with their Workers.
class Workers {
 public:
  Workers(Loop& loop, size_t threads);
  /// Finishes the jobs that are queued.
  ~Workers();

  /// Runs `job` on a worker, and gives what it returns or throws. Even a task that is cancelled waits for the job's
  /// end, so the job may use the variables of the task that awaits it. A job that takes a `std::stop_token` is told.
  template <class Job>
  auto run(Job job) {
    if constexpr (std::is_invocable_v<Job, std::stop_token>) {
      std::stop_source stop = new_stop_source();
      return start([job = std::move(job), token = stop.get_token()]() mutable { return job(token); },
                   [stop]() mutable { stop.request_stop(); });
    } else {
      return start(std::move(job), {});
    }
  }

  /// For a job that nobody waits for, such as a destructor that blocks. Any thread may call this.
  void post(Callback job) { enqueue({std::move(job), nullptr}); }

 private:
  struct Queued {
    Callback work;
    std::function<void(Status)> done;  ///< On the loop.
  };

  template <class Job, class T = std::invoke_result_t<Job>>
  Task<T> start(Job job, Callback on_cancel) {
    const auto state = std::make_shared<TaskStateOf<T>>();
    state->on_cancel = std::move(on_cancel);
    // The loop's thread does not touch the result until it hears of the job's end.
    auto work = [job = std::move(job), &result = state->result]() mutable {
      if constexpr (std::is_void_v<T>) {
        job();
        result.emplace(kOk);
      } else {
        result.emplace(job());
      }
    };
    enqueue({std::move(work), [state](const Status& status) {
               if (!status.ok()) state->result.emplace(status.error());
               state->finish_wait();
             }});
    return Task<T>(state);
  }

  void enqueue(Queued job);
  void serve();

  Loop& loop_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Queued> jobs_;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace sandpool::io
