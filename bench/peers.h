// What the pool is compared with, all on the default template's own root file system. Each is timed in milliseconds,
// from the decision to run a command to its output, and throws Failure if it cannot run here.
#pragma once

#include "bench/bench.h"
#include "images/cache.h"
#include "vmm/vmm.h"

namespace sandpool::bench {

/// The same kernel, agent and devices as the pool's machines. Both run /bin/echo.
class Machines {
 public:
  Machines();

  double cold_boot();
  /// Always QEMU's, from a migration file that holds all of the guest's memory.
  double plain_restore();
  /// Only the time to migrate such a guest to a file once it has run `job`, with or without QEMU's limit on speed.
  double full_migration(const Job& job, bool limited);

 private:
  using Make = std::function<std::unique_ptr<vmm::Vmm>(vmm::Runtime, vmm::Vmm::OnExit)>;

  /// With `save_to`, the time is that of the saving.
  double run(const Make& make, const std::string& save_to = "", const Job& job = kEcho);
  Make plain_clone(bool limited);
  void save_plainly();

  testing::TempFolder folder_;
  Config config_;
  std::shared_ptr<const vmm::Backend> backend_;
  images::CacheEntry image_;
  vmm::MachineSpec spec_;
  bool saved_ = false;
};

class Containers {
 public:
  Containers();

  double runsc_run(const Job& job);
  /// The same in two steps. Several threads may take the second at once.
  void write_bundle(const protocol::Strings& argv);
  double run_bundle(const Job& job);
  /// Of a shell that was checkpointed just before it would run /bin/echo.
  double runsc_restore();
  /// Namespaces alone, with no isolation from the host's kernel.
  double bubblewrap(const Job& job);

 private:
  io::Invocation runsc(const protocol::Strings& arguments);
  void checkpoint();

  testing::TempFolder folder_;
  std::atomic<int> containers_ = 0;
  bool checkpointed_ = false;
};

}  // namespace sandpool::bench
