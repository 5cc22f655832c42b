// How large a reserve recent callers have needed. It does no I/O and has no clock of its own.
//
// A reserve serves everybody if it lasts until its first replacement is ready. So the need is the most callers that
// came within any one refill time, which covers a burst and a steady rate alike.
#pragma once

#include <deque>
#include <optional>

#include "core/units.h"

namespace sandpool::pool {

class Demand {
 public:
  /// Until one has been measured.
  static constexpr Millis kAssumedRefill{500};

  /// It counts up to `most`, and forgets a peak after `memory`.
  Demand(uint32_t most, Millis memory) : most_(most), memory_(memory) {}

  void set_bounds(uint32_t most, Millis memory);
  void on_caller(TimePoint now);
  void on_refill(Millis taken);

  uint32_t need(TimePoint now);
  /// When the need falls, if nobody comes.
  std::optional<TimePoint> next_fall() const;
  std::optional<Millis> refill_time() const { return refill_; }

 private:
  struct Peak {
    TimePoint until;
    uint32_t callers;
  };

  uint32_t most_;
  Millis memory_;
  std::optional<Millis> refill_;
  std::deque<TimePoint> callers_;
  std::deque<Peak> peaks_;  // each is later and lower than the one before
};

}  // namespace sandpool::pool
