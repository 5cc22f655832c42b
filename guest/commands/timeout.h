// A timer for a command's time limit, which stands still while commands cannot run.
#pragma once

#include <optional>

#include "guest/events.h"

namespace sandpool::guest {

/// On most back ends the guest's clock runs on through a pause, and on gVisor also from a checkpoint to its restore.
class Timeout {
 public:
  Timeout();
  Timeout(const Timeout&) = delete;
  Timeout& operator=(const Timeout&) = delete;
  ~Timeout();

  void after(Millis delay, Callback task);
  void cancel();

  /// Stops those that are running, or lets them go on with the time that they had left.
  static void suspend_all(bool suspended);
  /// A clock that stands still with them.
  static TimePoint now();

 private:
  Timer timer_;
  Callback task_;
  TimePoint due_;
  /// Only while it is suspended.
  std::optional<Millis> left_;
};

}  // namespace sandpool::guest
