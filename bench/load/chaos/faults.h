// Carries out planned. Each touches only the run's own daemon, its processes, its socket or its disk.
#pragma once

#include "bench/load/chaos/daemon.h"
#include "bench/load/chaos/jobs.h"

namespace sandpool::load::chaos {

class FaultInjector {
 public:
  FaultInjector(const DaemonUnderTest& subject, RunState& state) : daemon_(subject), state_(state) {}

  /// Returns once the fault is over, with whether it took effect. Strikes of different kinds may run at once.
  bool strike(const PlannedFault& strike);
  /// Continues the stopped processes that the daemon has had no reason to miss, such as spares.
  void continue_all();

 private:
  Fd choose_process(uint64_t dice) const;
  bool stop_process(const PlannedFault& strike);
  bool drop_mid_frame(const PlannedFault& strike);
  bool limit_descriptors(const PlannedFault& strike);
  bool flood(const PlannedFault& strike);
  bool fill_disk(const PlannedFault& strike);

  const DaemonUnderTest& daemon_;
  RunState& state_;
  std::vector<Fd> stopped_;
};

}  // namespace sandpool::load::chaos
