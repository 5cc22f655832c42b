#include "guest/commands/timeout.h"

#include <algorithm>
#include <set>
#include <utility>

namespace sandpool::guest {
namespace {

std::set<Timeout*>& all_timeouts() {
  static std::set<Timeout*> all;
  return all;
}

std::optional<TimePoint> suspended_at;
Clock::duration time_suspended{};

}  // namespace

Timeout::Timeout() { all_timeouts().insert(this); }

Timeout::~Timeout() { all_timeouts().erase(this); }

void Timeout::after(Millis delay, Callback task) {
  task_ = std::move(task);
  due_ = Clock::now() + delay;
  left_.reset();
  timer_.after(delay, [this] { std::exchange(task_, nullptr)(); });
}

void Timeout::cancel() {
  timer_.cancel();
  task_ = nullptr;
  left_.reset();
}

TimePoint Timeout::now() { return suspended_at.value_or(Clock::now()) - time_suspended; }

void Timeout::suspend_all(bool suspended) {
  if (!suspended_at && !suspended) return;
  if (suspended_at) time_suspended += Clock::now() - *suspended_at;
  suspended_at = suspended ? std::optional(Clock::now()) : std::nullopt;
  for (Timeout* one : all_timeouts()) {
    if (suspended && one->task_ && !one->left_) {
      one->left_ = std::max(Millis(0), std::chrono::ceil<Millis>(one->due_ - Clock::now()));
      one->timer_.cancel();
    } else if (!suspended && one->left_) {
      one->after(*one->left_, std::move(one->task_));
    }
  }
}

}  // namespace sandpool::guest
