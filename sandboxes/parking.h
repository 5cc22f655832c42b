// Moves sandboxes to disk when they have been paused or idle for long enough.
#pragma once

#include "sandboxes/sandboxes.h"

namespace sandpool::sandboxes {

class Parking {
 public:
  /// One that uses more of a core than this is not idle.
  static constexpr double kBusyCores = 0.05;
  /// One that could not be moved is left alone for this long.
  static constexpr Millis kRetryAfter = std::chrono::minutes(1);

  /// `config` is read anew for each decision.
  Parking(io::Loop& loop, const ParkingConfig& config, const Sandboxes& sandboxes);

  /// Begins no more moves.
  void stop() { ticker_.cancel(); }
  io::Task<> close() { return moves_.close({Code::shutting_down, "the daemon is shutting down"}); }

 private:
  void tick();
  bool is_due(const Sandbox& sandbox) const;
  io::Task<> move(Sandboxes::Handle sandbox);

  const ParkingConfig& config_;
  const Sandboxes& sandboxes_;
  size_t moving_ = 0;
  io::Timer ticker_;
  io::Gate moves_;
};

}  // namespace sandpool::sandboxes
