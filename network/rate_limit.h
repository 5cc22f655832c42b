// Holds a flow of bytes to a rate, after a burst of a tenth of a second's worth.
#pragma once

#include <algorithm>

#include "core/units.h"

namespace sandpool::network {

class RateLimit {
 public:
  /// The next bytes may go from then on.
  TimePoint free_at() const { return paid_until_ - kBurst; }

  void spend(size_t bytes, uint64_t bytes_a_second, TimePoint now) {
    paid_until_ = std::max(paid_until_, now) + std::chrono::nanoseconds(bytes * 1'000'000'000 / bytes_a_second);
  }

 private:
  static constexpr Millis kBurst{100};

  TimePoint paid_until_;
};

}  // namespace sandpool::network
