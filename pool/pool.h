// Carries out the decisions of the pool's state machine on real machines, and leases them to callers.
#pragma once

#include "core/lifetime.h"
#include "machine/disk_watch.h"
#include "machine/meter.h"
#include "pool/lease.h"
#include "templates/registry.h"

namespace sandpool::pool {

/// It has one queue and one reserve for each template of the registry that it observes.
class Pool final : public templates::Registry::Observer {
 public:
  /// With no `wait` given, a caller whose template is still being built waits this long.
  static constexpr Millis kBuildWait = std::chrono::minutes(15);
  /// Refill and teardown yield the CPU for this long, and up to a `Meter::kInterval` more, so they cannot starve.
  static constexpr Millis kLongestYield{1000};

  struct Report {
    std::shared_ptr<const templates::Template> of;
    PoolCounts counts;
    std::shared_ptr<const Timings> timings;
    std::optional<Millis> refill;
    channel::Channel::Counters traffic;
    std::string blocked;
    uint64_t memory = 0;
  };

  struct OwnStart {
    std::string name;
    machine::LoadedSnapshot from;
    machine::Memory memory = machine::Memory::copied;
    std::vector<vmm::VolumeFile> volumes;
    std::function<io::Task<>()> before_processes;
  };

  /// Machines get their folders under `folder`. `backends` decide how many may start at once.
  Pool(io::Loop& loop, const Config& config, const vmm::Choices& backends, machine::DiskWatch& disk,
       supervisor::Supervisor& supervisor, std::string folder);

  /// A warm machine, if there is one to be had at once.
  std::optional<Lease> take_warm(const templates::Template& wanted);
  /// The next machine of that template.
  io::Task<Lease> acquire(const templates::Template& wanted, const Owner& owner, std::optional<Millis> wait);
  /// Empty slots for machines that start from a snapshot of their own. They count under the template `home`.
  io::Task<std::vector<Lease>> request_slots(const templates::Template& home, const Owner& owner,
                                             std::optional<Millis> wait, SlotRequest slot_request);
  /// `lease` needs its `settings`. It gets its machine at once, which is running when the task ends.
  io::Task<> start_in(Lease& lease, OwnStart how);
  /// For a machine that has outlived a daemon. It has yet to `rejoin` its guest, and the lease has no settings.
  Lease take_over(const templates::Template& home, const std::string& name,
                  std::shared_ptr<const machine::Origin> origin, vmm::SurvivingVmm survivor);

  /// Takes up the limits that the configuration has now.
  void apply_limits();
  /// Memory that no machine's own figure includes, and that the reserves must leave room for.
  void set_shared_memory(uint64_t bytes) { shared_memory_ = bytes; }
  uint64_t memory_budget() const { return memory_budget_; }
  uint64_t free_memory() const { return state_.free_memory(); }
  uint32_t parallel_starts() const { return state_.parallel_starts(); }
  /// Of the templates that this owner can use.
  std::vector<Report> reports(const Owner& owner) const;

  /// Refuses all callers from now on, and stops each machine that is not leased.
  void shut_down();
  /// Waits until no machine is on its way out.
  io::Task<> finish_stopping();
  /// After `shut_down`: waits until no machine is left.
  io::Task<> close();

  void on_added(std::shared_ptr<templates::Template> added) override;
  void on_resized(const templates::Template& resized, const templates::Definition& wanted) override;
  void on_ready(const templates::Template& ready) override;
  void on_asleep(const templates::Template& asleep) override;
  bool is_in_use(const templates::Template& one) const override;
  bool has_waiters(const templates::Template& one) const override;
  void on_failed(const templates::Template& failed) override;
  void on_retired(const templates::Template& retired) override;
  size_t count_retired() const override { return state_.retired_pools(); }

 private:
  friend class Lease;

  /// Under the index that the state machine has for it.
  struct TemplatePool {
    std::shared_ptr<templates::Template> of;
    std::shared_ptr<Timings> timings = std::make_shared<Timings>();
    TimePoint last_miss;
    channel::Channel::Counters past_traffic;
  };

  struct Slot {
    size_t pool = 0;
    std::shared_ptr<machine::Machine> machine;
    std::shared_ptr<const TemplateConfig> settings;
    TimePoint started;  ///< Unset for a spare.
    std::function<void(const Error&)> on_lost;
    Error ending = stopped_for_shutdown();
    std::optional<Size> size;  ///< If that is less than its hardware.
  };

  static Error stopped_for_shutdown();
  static void add_traffic(channel::Channel::Counters& total, const machine::Machine& machine);
  size_t index_of(const templates::Template& one) const;
  Sizes sizes_of(const templates::Definition& definition) const;
  void warn_if_blocked(size_t pool) const;
  Lease lease_of(SlotId slot);
  void cancel(WaiterId waiter);
  void release(SlotId slot, const Error& why);
  void settle();
  void settle_after_replies();
  void perform(const Action& action);
  void grant(SlotId slot, WaiterId waiter, bool hit);
  void grant_slots(const Action& action);

  // machines.cpp
  void launch(size_t pool, SlotId slot, const std::string& name, const machine::LoadedSnapshot& from,
              const vmm::Snapshot* fork_server, std::vector<vmm::VolumeFile> volumes = {});
  void add_machine(size_t pool, SlotId slot, const std::string& name, const machine::Machine::MakeVmm& make_vmm,
                   std::shared_ptr<const machine::Origin> origin);
  vmm::Runtime runtime() { return {loop_, launches_, saves_, teardowns_, &supervisor_}; }
  io::Task<> start(SlotId slot, machine::Memory memory, std::function<io::Task<>()> before_processes = {});
  io::Task<> prime(SlotId slot);
  io::Task<> or_lose(SlotId slot, io::Task<> step);
  io::Task<> stop(SlotId slot);
  void lose(SlotId slot, const std::string& reason);
  void yield_cpu(SlotId slot, bool yielding);
  bool anybody_waits() const;
  void hurry();

  // memory.cpp
  machine::Meter::Machines machines_to_measure() const;
  void on_metered();
  void budget_reserves();
  void keep_within_memory();
  void hold_to(SlotId slot, const Size& size);
  void keep_within_sizes();

  io::Loop& loop_;
  const Config& config_;
  machine::DiskWatch& disk_;
  supervisor::Supervisor& supervisor_;
  std::string folder_;

  PoolState state_;
  std::vector<TemplatePool> pools_;
  bool shutting_down_ = false;
  bool settling_ = false;
  bool settle_due_ = false;
  WaiterId last_waiter_ = 0;
  std::unordered_map<WaiterId, io::Promise<Lease>> waiters_;
  std::unordered_map<WaiterId, io::Promise<std::vector<Lease>>> slot_waiters_;
  uint64_t memory_budget_ = 0;
  /// The budget; or, after that was lowered, the earlier one until leased machines fit in the new.
  uint64_t memory_ceiling_ = 0;
  uint64_t shared_memory_ = 0;
  /// Machines that nobody waits for, and since when.
  std::map<SlotId, TimePoint> yielding_;
  /// Machines that are being primed, and whether that was cut short.
  std::map<SlotId, bool> priming_cut_short_;
  io::Timer wakeup_;
  std::optional<TimePoint> wakeup_at_;
  io::Condition<> machine_stopped_;
  Lifetime lifetime_;
  io::Workers launches_;
  io::Workers saves_;
  io::Workers teardowns_;
  std::unordered_map<SlotId, Slot> slots_;
  machine::Meter meter_;
  io::Gate tasks_;
};

}  // namespace sandpool::pool
