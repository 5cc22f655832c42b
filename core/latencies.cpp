#include "core/latencies.h"

#include <algorithm>
#include <utility>

namespace sandpool {

void Latencies::add(Clock::duration time) {
  const uint64_t micros = std::chrono::ceil<std::chrono::microseconds>(time).count();
  if (latest_.size() < kKept) latest_.push_back(0);
  latest_[summary_.count++ % kKept] = micros;
  summary_.sum += micros;
  stale_ = true;
}

const Latencies::Summary& Latencies::summary() const {
  if (!std::exchange(stale_, false)) return summary_;
  std::vector<uint64_t> sorted = latest_;
  std::ranges::sort(sorted);
  const auto rank = [&](size_t percent) { return sorted[(sorted.size() * percent + 99) / 100 - 1]; };
  summary_ = {summary_.count, summary_.sum, rank(50), rank(90), rank(99), sorted.back()};
  return summary_;
}

}  // namespace sandpool
