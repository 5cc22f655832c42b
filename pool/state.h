// The pool's decisions, with no I/O and no clock of its own: facts go in, actions come out.
//
//   (spare ->) starting -> priming -> warm -> leased -> stopping
//
// A machine may go from any phase to stopping, and straight from starting to leased when a caller is waiting.
// A slot that a caller gets for a snapshot of its own, such as a checkpoint, goes from requested to leased.
// From the moment that a machine is a caller's until it has stopped, it is charged the memory that it can grow to.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "core/error.h"
#include "pool/demand.h"
#include "pool/fair_queue.h"

namespace sandpool::pool {

using SlotId = uint64_t;

enum class Phase { starting, priming, warm, leased, stopping, spare, requested };

struct Action {
  /// `launch` makes a machine, and `start` loads a guest into one. `grant` gives a waiter a machine, and
  /// `grant_slots` gives it `count` empty slots, from `slot` on.
  enum class Kind { launch, start, prime, grant, grant_slots, refuse, stop };
  Kind kind;
  size_t pool = 0;
  SlotId slot = 0;
  WaiterId waiter = 0;
  bool hit = false;
  Error error{};
  uint32_t count = 1;
};

/// What a caller needs for machines of its own. It gets all of it at once, or none.
struct SlotRequest {
  uint32_t count = 1;
  uint64_t charge = 0;  ///< For each.
  SlotId replaces = 0;  ///< A machine that will make way, and whose room counts as free.
  SlotId beside = 0;    ///< A machine that the caller keeps meanwhile, so its memory cannot come free.
};

struct Sizes {
  uint32_t warm = 0;
  uint32_t warm_max = 0;
  uint32_t spare = 0;
  uint32_t max = 0;
  Millis shrink_after = std::chrono::minutes(1);
  /// A client decides how long its priming takes, so that holds up no other pool.
  bool of_client = false;
};

struct PoolCounts {
  std::string name;
  Sizes sizes;
  uint32_t target = 0;
  bool ready = false;
  std::array<uint32_t, 7> phases{};
  uint32_t waiting = 0;
  uint32_t slots_awaited = 0;  ///< By callers who bring their own snapshot. They are not among the `waiting`.
  uint64_t hits = 0;
  uint64_t misses = 0;
  uint64_t failures = 0;
  std::string last_failure;

  uint32_t in(Phase phase) const { return phases.at(static_cast<size_t>(phase)); }
  uint32_t on_the_way() const { return in(Phase::starting) + in(Phase::priming); }
  /// Machines that belong to a caller.
  uint32_t taken() const { return in(Phase::leased) + in(Phase::requested); }
  uint32_t total() const { return in(Phase::spare) + on_the_way() + in(Phase::warm) + taken() + in(Phase::stopping); }
};

class PoolState {
 public:
  static constexpr Millis kFirstBackOff{100};
  static constexpr Millis kLongestBackOff{10'000};
  /// After a hit the caller's first command gets the CPU to itself for this long, unless the reserve is used up.
  static constexpr Millis kRefillDelay{25};

  /// `parallel_starts` is shared by all pools; `queue_limit` applies to each.
  PoolState(uint32_t parallel_starts, uint32_t queue_limit)
      : parallel_starts_(parallel_starts), queue_limit_(queue_limit) {}

  /// It may get the index of a retired one that has emptied.
  size_t add_pool(std::string name, Sizes sizes);
  /// It starts no more machines, and refuses those who wait for one. Leased ones go on.
  void retire(size_t pool, const Error& error);
  /// A lower `max` ends no lease.
  void resize(size_t pool, Sizes sizes);
  void set_queue_limit(uint32_t limit) { queue_limit_ = limit; }
  /// Machines of an earlier version are stopped, unless they are leased. Those who wait get the new one.
  void template_ready(size_t pool, uint64_t charge = 0);
  /// Its machines are stopped, unless they are leased, and callers wait until it is ready again.
  void template_asleep(size_t pool);
  /// Refuses those who wait for it, unless an earlier version still serves.
  void template_failed(size_t pool, const Error& error);

  /// Each waiter gets exactly one grant or refusal, unless it is cancelled first. Ids must rise.
  void acquire(size_t pool, WaiterId waiter, Millis wait, TimePoint now, const Owner& owner = {});
  /// An `acquire` that needs no waiter and no action. Nothing happens unless it is a hit.
  std::optional<SlotId> take_warm(size_t pool, TimePoint now);
  /// Waits for room, which the reserve gives up. The waiter gets `grant_slots` or a refusal.
  void request_slots(size_t pool, WaiterId waiter, Millis wait, SlotRequest slot_request, TimePoint now,
                     const Owner& owner = {});
  /// A machine that an earlier daemon leased. It counts even beyond the limits.
  SlotId add_leased(size_t pool, uint64_t memory);
  void lower_charge(SlotId slot, uint64_t memory);
  void cancel(WaiterId waiter);
  void release(SlotId slot);

  void started(SlotId slot);
  void primed(SlotId slot);
  void failed(SlotId slot, const std::string& reason, TimePoint now);
  void stopped(SlotId slot);

  /// A machine became warm this long after its start, and takes this much memory.
  void measured(size_t pool, Millis refill, uint64_t memory);
  /// Callers wait unless all charges, and the memory that leased machines hold beyond theirs, fit in the limit.
  void set_memory_limit(uint64_t bytes) { memory_limit_ = bytes; }
  void set_uncharged_memory(uint64_t bytes) { memory_uncharged_ = bytes; }
  /// What that leaves.
  uint64_t free_memory() const;
  /// What all reserves together may take.
  void set_memory_for_reserves(uint64_t bytes) { memory_for_reserves_ = bytes; }

  /// Refuses all waiters, now and later, and stops each machine that is not leased.
  void shut_down();

  /// Call after any of the above and at `next_wakeup`. It ends waits, and decides what to start.
  void advance(TimePoint now);
  std::optional<TimePoint> next_wakeup() const;
  std::optional<Action> next_action();

  const PoolCounts& counts(size_t pool) const { return pools_.at(pool).counts; }
  /// Why the pool can give no sandbox although its template is built, or else nothing.
  std::string blocked(size_t pool) const;
  std::optional<Millis> refill_time(size_t pool) const { return pools_.at(pool).demand.refill_time(); }
  Phase phase(SlotId slot) const { return slots_.at(slot).phase; }
  uint64_t charge_of(SlotId slot) const { return slots_.contains(slot) ? slots_.at(slot).charge : 0; }
  bool refilling() const;
  const auto& spares(size_t pool) const { return pools_.at(pool).spares; }
  uint32_t parallel_starts() const { return parallel_starts_; }
  size_t pool_of(SlotId slot) const { return slots_.at(slot).pool; }
  bool is_leased(SlotId slot) const { return slots_.contains(slot) && phase(slot) == Phase::leased; }
  bool is_requested(SlotId slot) const { return slots_.contains(slot) && phase(slot) == Phase::requested; }
  /// Those that still have machines.
  size_t retired_pools() const;
  size_t machines() const { return slots_.size(); }

 private:
  struct TemplateState {
    PoolCounts counts;
    Demand demand;
    uint64_t memory_each = 0;
    uint64_t charge = 0;
    uint32_t admitted = 0;  ///< There is room and memory for this many of the first in `queue`.
    std::deque<SlotId> spares;
    std::deque<SlotId> warm;
    FairQueue fairness;
    std::set<QueuePosition> queue;       ///< Callers who wait for a machine of the template.
    std::set<QueuePosition> slot_queue;  ///< Callers who wait for empty slots. `fairness` orders both queues as one.
    bool retired = false;
    Millis back_off{0};
    std::optional<TimePoint> resting_until;  ///< After a failure.
    std::optional<TimePoint> refill_at;      ///< After a hit.

    bool may_start() const { return counts.ready && !resting_until && !refill_at; }
  };
  struct Slot {
    size_t pool;
    Phase phase;
    uint64_t charge = 0;
  };
  struct Waiter {
    size_t pool;
    Millis wait;
    TimePoint deadline;
    Owner owner;
    QueuePosition position;
    std::optional<SlotRequest> slot_request;
    bool admitted = false;  ///< There is memory for its `slot_request`.
  };

  // admission.cpp
  void admit_callers();
  std::vector<WaiterId> callers_within_max(const TemplateState& pool) const;
  std::vector<WaiterId> callers_in_order() const;
  uint64_t memory_needed(const Waiter& waiter) const;
  uint64_t least_limit_for(const Waiter& waiter) const;
  void charge(SlotId slot, uint64_t memory);

  // scheduling.cpp
  /// Why a pool wants another machine. The least is the most urgent.
  struct Need {
    enum class For { caller, reserve } who;
    uint64_t rank;                                  ///< The caller's id, or the size of the reserve.
    auto operator<=>(const Need&) const = default;  // NOLINT(modernize-use-nullptr): as for Owner
  };
  void serve_callers();
  bool refuse_late_callers(TimePoint now);
  void serve_slot_requests(size_t index);
  uint32_t callers_ahead_of(const Waiter& waiter) const;
  int64_t slots_lacking(const Waiter& waiter, uint32_t promised) const;
  bool make_room(const Waiter& waiter, uint32_t promised);
  bool stop_unclaimed_machine(size_t index, uint32_t callers_ahead);
  void grant_slots(WaiterId id);
  void size_reserves(TimePoint now);
  void end_delays(TimePoint now);
  void start_machines();
  std::optional<size_t> neediest_pool(uint32_t busy) const;
  std::optional<Need> need_of(const TemplateState& pool, uint32_t busy) const;
  uint32_t busy_machines() const;
  void launch_spares();

  bool replaces_in_its_pool(const Waiter& waiter) const;
  bool may_queue(size_t pool, WaiterId waiter, const Owner& owner);
  QueuePosition enqueue(size_t pool, WaiterId waiter, Millis wait, TimePoint now, const Owner& owner,
                        std::optional<SlotRequest> slot_request);
  SlotId add_slot(size_t pool, Phase phase);
  SlotId launch(size_t pool);
  void move(SlotId slot, Phase phase);
  void stop(SlotId slot);
  bool grant_to_first(SlotId slot);
  void refuse(WaiterId waiter, Error error);
  bool fails_to_start(size_t pool) const;
  std::string remedy_for_waiting(size_t pool) const;
  std::string describe(size_t pool) const;

  uint32_t parallel_starts_;
  uint32_t queue_limit_;
  uint64_t memory_for_reserves_ = UINT64_MAX;
  uint64_t memory_limit_ = UINT64_MAX;
  uint64_t memory_charged_ = 0;
  uint64_t memory_uncharged_ = 0;
  uint64_t memory_promised_ = 0;  ///< To callers who are admitted.
  bool short_of_memory_ = false;  ///< Somebody waits for it.
  bool shutting_down_ = false;
  SlotId last_slot_ = 0;
  std::vector<TemplateState> pools_;
  std::map<SlotId, Slot> slots_;
  std::unordered_map<WaiterId, Waiter> waiters_;
  std::set<std::pair<TimePoint, WaiterId>> deadlines_;
  std::deque<Action> actions_;
};

}  // namespace sandpool::pool
