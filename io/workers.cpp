#include "io/workers.h"

#include <utility>

#include "io/heap.h"

namespace sandpool::io {
namespace {

constexpr Millis kIdleBeforeTrim{1000};

}  // namespace

#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
std::stop_source new_stop_source() { return {}; }
#pragma GCC diagnostic pop

Workers::Workers(Loop& loop, size_t threads) : loop_(loop) {
  for (size_t i = 0; i < threads; ++i) threads_.emplace_back([this] { serve(); });
}

Workers::~Workers() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  wake_.notify_all();
}

void Workers::enqueue(Queued job) {
  {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
  }
  wake_.notify_one();
}

void Workers::serve() {
  const auto is_needed = [this] { return stopping_ || !jobs_.empty(); };
  for (bool has_worked = false;; has_worked = true) {
    std::unique_lock lock(mutex_);
    if (has_worked && !wake_.wait_for(lock, kIdleBeforeTrim, is_needed)) {
      lock.unlock();
      trim_own_heap();
      lock.lock();
    }
    wake_.wait(lock, is_needed);
    if (jobs_.empty()) return;
    Queued job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();

    Status status = kOk;
    try {
      std::exchange(job.work, nullptr)();
    } catch (const std::exception& exception) {
      status = to_error(exception);
    }
    if (job.done) loop_.post([done = std::move(job.done), status] { done(status); });
  }
}

}  // namespace sandpool::io
