// What the pool is compared with. Each is timed from the decision to run /bin/echo to its output.
#pragma once

#include "pool/cache.h"
#include "tests/support/daemon.h"
#include "vmm/machine.h"

namespace sandpool::bench {

double milliseconds_since(TimePoint start);

class Peers {
 public:
  /// Both peers use the default template's own root file system.
  Peers();

  /// The same kernel, agent and machine as the pool's, booted instead of restored.
  double cold_boot();
  /// Throws Failure if runsc is missing or cannot run here.
  double runsc_run();

 private:
  void make_bundle();

  testing::TempFolder folder_;
  Config config_;
  std::unique_ptr<vmm::Backend> backend_;
  pool::CacheEntry image_;
  vmm::Blueprint blueprint_;
  int containers_ = 0;
};

}  // namespace sandpool::bench
