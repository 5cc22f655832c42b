// Carries out the pool state machine's actions on real sandboxes, and gets their templates built.
#pragma once

#include "core/latencies.h"
#include "pool/meter.h"
#include "pool/sandbox.h"
#include "pool/state.h"
#include "pool/templates.h"
#include "vmm/backends.h"

namespace sandpool::pool {

class Pool {
 public:
  /// With no `wait` given, a caller whose template is still being built waits this long.
  static constexpr Millis kBuildWait = std::chrono::minutes(15);

  /// Refill and teardown yield the CPU for this long, and up to a `Meter::kInterval` more, so they cannot starve.
  static constexpr Millis kLongestYield{1000};

  struct Timings {
    Latencies acquire;
    Latencies restore;
    Latencies exec;
  };

  struct Grant {
    SlotId slot;
    Sandbox* sandbox;  ///< Valid until the slot is released or lost.
    bool warm;
    std::string_view isolation;
  };

  struct Report {
    PoolCounts counts;
    std::string_view state;  ///< building, ready or failed
    std::string step;
    const Timings* timings;
    std::optional<Millis> refill;
    io::Channel::Counters traffic;
    const vmm::Backend* backend;
    const vmm::Snapshot* snapshot;  ///< Null until it is built.
    uint64_t memory = 0;
  };

  /// Machines get their folders under `folder`.
  Pool(io::Loop& loop, const Config& config, const vmm::Choices& backends, std::string folder);
  ~Pool();

  /// Throws `not_found`.
  size_t find(const std::string& template_name) const;
  const TemplateConfig& settings(size_t pool) const { return config_.templates.at(pool); }
  const vmm::Backend& backend(size_t pool) const { return *backends_.at(pool).backend; }
  const vmm::Backend& weakest_backend() const { return vmm::weakest(backends_); }
  std::vector<Report> reports() const;
  Timings& timings(size_t pool) { return sources_.at(pool).timings; }
  const Meter::Reading& reading(SlotId slot) const { return slots_.at(slot).reading; }
  uint64_t memory_budget() const { return memory_budget_; }

  WaiterId new_waiter() { return ++last_waiter_; }
  /// `done` may run before this returns.
  void acquire(size_t pool, WaiterId waiter, std::optional<Millis> wait, std::function<void(Result<Grant>)> done);
  void cancel(WaiterId waiter);
  /// Destroys the sandbox, and fails its open calls with `why`.
  void release(SlotId slot, const Error& why);
  /// A leased sandbox has died. The slot need not be released.
  void on_lost(std::function<void(const std::string& id, const Error&)> callback) { on_lost_ = std::move(callback); }

  void drain();
  /// No machine is left and no build is running.
  bool idle() const;

 private:
  struct Source {
    std::optional<Template> built;
    bool building = false;
    std::string step;
    std::optional<Error> failure;
    Millis retry_delay = std::chrono::seconds(5);
    std::unique_ptr<io::Timer> retry;
    Timings timings;
    io::Channel::Counters past_traffic;
  };
  struct Waiter {
    std::function<void(Result<Grant>)> done;
    TimePoint since;
  };
  struct Slot {
    size_t pool = 0;
    std::unique_ptr<Sandbox> sandbox;
    TimePoint started;  ///< Unset for a spare.
    Meter::Reading reading;
    bool leased = false;
    Error ending{Code::sandbox_lost, "the sandbox was stopped"};
  };

  void build(size_t pool);
  void on_built(size_t pool, Result<Template> result);
  void settle();
  void settle_after_replies();
  void perform(const Action& action);
  void launch(size_t pool, SlotId slot);
  void on_restored(SlotId slot);
  void on_primed(SlotId slot);
  void stop(SlotId slot);
  void yield_cpu(SlotId slot, bool yielding);
  bool anybody_waits() const;
  void hurry();
  void budget_reserves();
  void on_metered();
  void lose(size_t pool, SlotId slot, const std::string& reason);

  io::Loop& loop_;
  const Config& config_;
  const vmm::Choices& backends_;
  std::string folder_;
  PoolState state_;
  std::atomic<bool> draining_ = false;
  bool settling_ = false;
  bool settle_due_ = false;
  WaiterId last_waiter_ = 0;
  std::function<void(const std::string&, const Error&)> on_lost_;
  std::unordered_map<WaiterId, Waiter> waiters_;
  uint64_t memory_budget_;
  /// Machines that nobody waits for, and since when.
  std::map<SlotId, TimePoint> yielding_;
  /// Machines that are being primed, and whether that was cut short.
  std::map<SlotId, bool> priming_;
  io::Timer wakeup_;
  std::optional<TimePoint> wakeup_at_;
  std::vector<Source> sources_;
  Lifetime lifetime_;
  io::Workers builders_;
  io::Workers workers_;
  std::unordered_map<SlotId, Slot> slots_;
  Meter meter_;
};

}  // namespace sandpool::pool
