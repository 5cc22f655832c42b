// Carries out strikes. Each touches only the run's own daemon, its processes, its socket or its disk.
#pragma once

#include "bench/load/chaos/jobs.h"
#include "bench/load/chaos/subject.h"

namespace sandpool::load::chaos {

class Saboteur {
 public:
  Saboteur(const Subject& subject, Stage& stage) : subject_(subject), stage_(stage) {}

  /// Returns once the fault is over, with whether it took effect. Strikes of different kinds may run at once.
  bool strike(const Strike& strike);
  /// Continues the stopped processes that the daemon has had no reason to miss, such as spares.
  void continue_all();

 private:
  Fd choose_process(uint64_t dice) const;
  bool stop_process(const Strike& strike);
  bool drop_mid_frame(const Strike& strike);
  bool limit_descriptors(const Strike& strike);
  bool flood(const Strike& strike);
  bool fill_disk(const Strike& strike);

  const Subject& subject_;
  Stage& stage_;
  std::vector<Fd> stopped_;
};

}  // namespace sandpool::load::chaos
