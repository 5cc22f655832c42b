// Threads for work that would block the loop.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "core/error.h"
#include "io/loop.h"

namespace sandpool::io {

/// The kernel ties a child's death signal to the thread that started it, so children die with their Workers.
class Workers {
 public:
  Workers(Loop& loop, size_t threads);
  /// Finishes the jobs that are queued.
  ~Workers();

  /// Runs `job` on a worker, then `done` on the loop, with the job's exception if it threw one.
  void run(Task job, std::function<void(Status)> done);

 private:
  struct Job {
    Task work;
    std::function<void(Status)> done;
  };

  void serve();

  Loop& loop_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Job> jobs_;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace sandpool::io
