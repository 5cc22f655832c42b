// A caller's hold on one of the pool's machines, or on a slot for one. The machine is destroyed when the lease ends.
#pragma once

#include "core/latencies.h"
#include "machine/machine.h"
#include "pool/state.h"

namespace sandpool::pool {

class Pool;

/// Of one template's pool.
struct Timings {
  Latencies acquire;
  Latencies restore;
  Latencies exec;
};

class Lease {
 public:
  Lease(Pool& pool, SlotId slot) : pool_(&pool), slot_(slot) {}
  Lease(Lease&& other) noexcept = default;
  ~Lease();

  SlotId slot() const { return slot_; }
  /// Destroys the machine now, and fails its open calls with `why`.
  void end(const Error& why);
  /// It is charged for only that much, and its machine is lost if it takes more of the host.
  void hold_to(const Size& size);
  /// For when the machine dies. The lease has then ended.
  void on_lost(std::function<void(const Error&)> callback);

  // An empty slot has only `timings`, until a machine is started in it.
  std::shared_ptr<machine::Machine> machine;
  std::shared_ptr<const TemplateConfig> settings;
  std::shared_ptr<Timings> timings;
  bool warm = false;
  /// What its holder needs to keep, and the pool knows nothing of.
  std::shared_ptr<void> quota;
  std::vector<std::shared_ptr<void>> volumes;

 private:
  struct NotOwned {
    void operator()(Pool* /*pool*/) const {}
  };

  std::unique_ptr<Pool, NotOwned> pool_;  ///< Null once the lease has been moved or has ended.
  SlotId slot_;
};

}  // namespace sandpool::pool
