// Decides how long to leave a command's pipe alone, so that a chatty command's output gathers there. It does no I/O.
#pragma once

#include <algorithm>

#include "core/units.h"

namespace sandpool::guest {

class Pacer {
 public:
  /// This many reads in quick succession are never delayed.
  static constexpr unsigned kBurst = 8;
  /// A longer silence ends a burst.
  static constexpr Millis kQuiet{8};
  static constexpr Millis kLongestHold{32};
  /// Output that comes faster than this is a flood, which nobody reads as it comes, and may be held for longer.
  static constexpr size_t kFloodBytesPerMs = 16;
  static constexpr Millis kLongestFloodHold{128};

  /// After a read that emptied a pipe. The fuller it was, the shorter the hold, so that the command is not blocked.
  Millis hold(size_t got, size_t capacity, TimePoint now) {
    reads_ = now <= resumes_ + kQuiet ? std::min(reads_ + 1, kBurst) : 1;
    if (!chatty()) {
      period_ = Millis(0);
    } else if (got > capacity / 4 * 3) {
      period_ /= 2;
    } else if (got < capacity / 3) {
      const bool flood = got >= kFloodBytesPerMs * static_cast<size_t>(wait_.count());
      period_ = std::clamp(period_ * 2, Millis(1), flood ? kLongestFloodHold : kLongestHold);
    }
    // Periods are powers of two on one grid, so that the holds of different commands end together and share a write.
    wait_ = period_ == Millis(0) ? period_ : period_ - elapsed(TimePoint(), now) % period_;
    resumes_ = now + wait_;
    return wait_;
  }

  /// On a busy host this comes late, which is no silence of the command's.
  void end_hold(TimePoint now) { resumes_ = now; }

  bool chatty() const { return reads_ == kBurst; }
  /// The command was spoken to, and its answer should not wait.
  void reset() { reads_ = 0; }

 private:
  unsigned reads_ = 0;
  Millis period_{0};
  Millis wait_{0};
  TimePoint resumes_;
};

}  // namespace sandpool::guest
