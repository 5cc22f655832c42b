// Carries out the pool state machine's actions on real sandboxes.
#pragma once

#include "machine/disk_watch.h"
#include "machine/machine.h"
#include "machine/meter.h"
#include "pool/state.h"
#include "templates/registry.h"
#include "vmm/backends.h"

namespace sandpool::pool {

class Pool {
 public:
  /// With no `wait` given, a caller whose template is still being built waits this long.
  static constexpr Millis kBuildWait = std::chrono::minutes(15);

  /// Refill and teardown yield the CPU for this long, and up to a `Meter::kInterval` more, so they cannot starve.
  static constexpr Millis kLongestYield{1000};

  /// A sandbox is charged its guest's memory, and this much for its VMM and its lane.
  static constexpr uint64_t kMemoryAllowance = 96 * kMiB;

  /// A leased sandbox that nobody holds yet, or room for one. It is given up unless it is taken.
  class Grant {
   public:
    Grant(Pool& pool, SlotId slot, bool warm) : pool_(pool), slot_(slot), warm_(warm) {}
    Grant(Grant&& other) noexcept : pool_(other.pool_), slot_(other.take()), warm_(other.warm_) {}
    ~Grant();

    SlotId slot() const { return slot_; }
    bool warm() const { return warm_; }
    SlotId take() { return std::exchange(slot_, 0); }

   private:
    Pool& pool_;
    SlotId slot_;
    bool warm_;
  };
  using OnGrant = std::function<void(Result<Grant>)>;
  using OnRooms = std::function<void(Result<std::vector<Grant>>)>;

  struct Slot {
    size_t pool = 0;
    std::unique_ptr<machine::Machine> sandbox;
    std::shared_ptr<const TemplateConfig> settings;
    std::shared_ptr<const templates::Origin> origin;
    store::Pin workspace;  ///< One that it was given, and that its origin therefore lacks.
    TimePoint started;     ///< Unset for a spare.
    machine::Meter::Reading reading;
    bool leased = false;
    WaiterId placed_for = 0;
    Error ending{Code::shutting_down, "the sandbox was stopped, as the daemon is shutting down"};
  };

  struct Report {
    PoolCounts counts;
    const templates::Template* source;
    std::optional<Millis> refill;
    channel::Channel::Counters traffic;
    std::string blocked;
    uint64_t memory = 0;
  };

  /// Machines get their folders under `folder`.
  Pool(io::Loop& loop, const Config& config, const vmm::Choices& backends, std::string folder);

  const templates::Registry& sources() const { return sources_; }
  /// Takes up the limits and templates that the configuration has now.
  void reconfigure(const vmm::Choices& backends);
  /// For each configured template.
  const vmm::Choices& backends() const { return backends_; }
  void add_template(templates::Version version, std::optional<Owner> owner = {});
  /// The new counts apply at once, and the old version serves until the new one is ready.
  void replace_template(size_t pool, templates::Version version);
  /// Its sandboxes that are leased go on.
  void retire_template(size_t pool);
  size_t retired_templates() const { return state_.retired_pools(); }
  /// Where a sandbox from saved state counts: in its template's pool, or in the first if that has gone.
  size_t home_of(const Owner& owner, const std::string& template_name) const {
    const auto own = sources_.lookup(owner, template_name);
    return own ? *own : sources_.first_configured();
  }
  const PoolCounts& counts(size_t pool) const { return state_.counts(pool); }

  uint32_t parallel_starts() const { return state_.parallel_starts(); }
  std::vector<Report> reports(const Owner& owner) const;
  templates::Timings& timings(size_t pool) { return sources_[pool].timings; }
  uint64_t memory_budget() const { return memory_budget_; }
  uint64_t free_memory() const { return state_.free_memory(); }
  machine::DiskWatch& disk() { return disk_; }
  /// Memory that no machine's own figure includes, and that the reserves must leave room for.
  void set_shared_memory(uint64_t bytes) { shared_memory_ = bytes; }

  /// Throws `sandbox_lost` if it has been released or lost.
  const Slot& leased(SlotId slot) const;
  /// For a leased one. Its commands now start in that folder.
  void note_workspace(SlotId slot, store::Pin workspace);
  network::HostNetwork& networks() { return networks_; }
  /// A hit, if there is one to be had at once.
  std::optional<Grant> take_warm(size_t pool);
  WaiterId new_waiter() { return ++last_waiter_; }
  // `done` may run before these return.
  void acquire(size_t pool, const Owner& owner, WaiterId waiter, std::optional<Millis> wait, OnGrant done);
  /// Room for sandboxes from a snapshot of their own.
  void reserve(size_t pool, const Owner& owner, WaiterId waiter, std::optional<Millis> wait, Placement rooms,
               OnRooms done);
  void start_in(Grant room, const std::string& id, std::shared_ptr<const TemplateConfig> settings,
                const templates::LoadedSnapshot& from, machine::Memory memory, OnGrant done);
  void cancel(WaiterId waiter);
  /// Destroys the sandbox if it is still leased, and fails its open calls with `why`.
  void release(SlotId slot, const Error& why);
  /// A leased sandbox has died. The slot need not be released.
  using OnLost = std::function<void(const std::string& id, SlotId slot, const Error&)>;
  void on_lost(OnLost callback) { on_lost_ = std::move(callback); }

  void drain();
  bool is_stopping_any() const;
  /// No machine is left and no build is running.
  bool idle() const;

 private:
  Sizes sizes_of(const templates::Version& version) const;
  void renew_reserve(size_t pool);
  void on_template_outcome(size_t pool);
  void settle();
  void settle_after_replies();
  void perform(const Action& action);
  void launch(size_t pool, SlotId slot, const std::string& id, const templates::LoadedSnapshot& from,
              const vmm::Snapshot* server = nullptr);
  void start(SlotId slot, machine::Memory memory = machine::Memory::copied);

  void give_rooms(const Action& action);
  void grant(SlotId slot, WaiterId waiter, bool hit);
  void on_restored(SlotId slot);
  void on_primed(SlotId slot);
  void stop(SlotId slot);
  void yield_cpu(SlotId slot, bool yielding);
  bool anybody_waits() const;
  void hurry();
  void budget_reserves();
  void keep_within_memory();
  void on_metered();
  void lose(size_t pool, SlotId slot, const std::string& reason);

  io::Loop& loop_;
  const Config& config_;

  vmm::Choices backends_;
  std::string folder_;
  machine::DiskWatch disk_;
  PoolState state_;
  bool draining_ = false;
  bool settling_ = false;
  bool settle_due_ = false;
  WaiterId last_waiter_ = 0;
  OnLost on_lost_;
  std::unordered_map<WaiterId, OnGrant> waiters_;
  std::unordered_map<WaiterId, OnRooms> room_waiters_;
  uint64_t memory_budget_ = 0;
  /// The budget; or, after that was lowered, the earlier one until leased machines fit in the new.
  uint64_t memory_ceiling_ = 0;
  uint64_t shared_memory_ = 0;
  /// Machines that nobody waits for, and since when.
  std::map<SlotId, TimePoint> yielding_;
  /// Machines that are being primed, and whether that was cut short.
  std::map<SlotId, bool> priming_;
  io::Timer wakeup_;
  std::optional<TimePoint> wakeup_at_;
  templates::Registry sources_;
  Lifetime lifetime_;
  io::Workers launches_;
  io::Workers saves_;
  io::Workers teardowns_;
  network::HostNetwork networks_{loop_, jail::Jail::of(config_), config_.network};
  std::unordered_map<SlotId, Slot> slots_;
  machine::Meter meter_;
};

}  // namespace sandpool::pool
