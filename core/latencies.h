// How long something has taken: totals from the start, and percentiles of the latest times.
#pragma once

#include <vector>

#include "core/units.h"

namespace sandpool {

class Latencies {
 public:
  static constexpr size_t kKept = 1024;

  /// In microseconds. Percentiles are by nearest rank, and 0 while there are no times.
  struct Summary {
    uint64_t count = 0;
    uint64_t sum = 0;
    uint64_t p50 = 0;
    uint64_t p90 = 0;
    uint64_t p99 = 0;
    uint64_t max = 0;
  };

  Latencies() { latest_.reserve(kKept); }

  void add(Clock::duration time);
  const Summary& summary() const;

 private:
  std::vector<uint64_t> latest_;
  mutable Summary summary_;
  mutable bool stale_ = false;
};

}  // namespace sandpool
