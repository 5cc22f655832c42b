#include "pool/pool.h"

#include <algorithm>

#include "core/ids.h"
#include "core/logs/log.h"

namespace sandpool::pool {
namespace {

/// All these threads spend much of their time waiting: for the jailer, for a VMM, or for the kernel to free things.
size_t workers_for_cores() { return std::clamp<size_t>(2 * size_t{io::usable_cores()}, 4, 128); }

/// A back end that starts nothing ahead spends a part of each start waiting for its own processes.
uint32_t starts_for_cores(const vmm::Choices& backends) {
  const bool waits = std::ranges::none_of(backends, [](const vmm::Choice& one) { return one.backend->starts_ahead(); });
  return (waits ? 2 : 1) * io::usable_cores();
}

}  // namespace

Pool::Pool(io::Loop& loop, const Config& config, const vmm::Choices& backends, machine::DiskWatch& disk,
           supervisor::Supervisor& supervisor, std::string folder)
    : loop_(loop),
      config_(config),
      disk_(disk),
      supervisor_(supervisor),
      folder_(std::move(folder)),
      state_(config.limits.parallel_starts > 0 ? config.limits.parallel_starts : starts_for_cores(backends),
             config.limits.queue),
      wakeup_(loop),
      machine_stopped_(loop),
      launches_(loop, workers_for_cores()),
      saves_(loop, workers_for_cores()),
      teardowns_(loop, workers_for_cores()),
      meter_(loop, std::bind_front(&Pool::machines_to_measure, this), std::bind_front(&Pool::on_metered, this)),
      tasks_(loop) {
  if (const std::string problem = io::yield_problem(); !problem.empty()) log::info(problem);
  apply_limits();
}

void Pool::apply_limits() {
  memory_budget_ = config_.limits.memory;
  state_.set_memory_limit(memory_budget_);
  state_.set_queue_limit(config_.limits.queue);
  settle_after_replies();
}

std::optional<Lease> Pool::take_warm(const templates::Template& wanted) {
  const size_t pool = index_of(wanted);
  const TimePoint now = Clock::now();
  const auto slot = state_.take_warm(pool, now);
  if (!slot) return {};
  pools_[pool].of->last_used = now;
  const bool can_wait =
      state_.counts(pool).in(Phase::warm) > 0 && wakeup_at_ && *wakeup_at_ <= now + PoolState::kRefillDelay;
  if (!can_wait) settle_after_replies();
  Lease lease = lease_of(*slot);
  lease.warm = true;
  return lease;
}

io::Task<Lease> Pool::acquire(const templates::Template& wanted, const Owner& owner, std::optional<Millis> wait) {
  if (wanted.failure && !wanted.loaded) return io::Task<Lease>::ready(*wanted.failure);
  if (auto hit = take_warm(wanted)) return io::Task<Lease>::ready(std::move(*hit));
  const size_t pool = index_of(wanted);
  const TimePoint now = pools_[pool].last_miss = Clock::now();
  pools_[pool].of->note_caller();
  const WaiterId waiter = ++last_waiter_;
  const io::Promise<Lease> granted(loop_, [this, waiter] { cancel(waiter); });
  waiters_.emplace(waiter, granted);
  const Millis usual = wanted.loaded ? config_.limits.wait : std::max(kBuildWait, config_.limits.wait);
  state_.acquire(pool, waiter, wait.value_or(usual), now, owner);
  settle();
  return granted.task();
}

io::Task<std::vector<Lease>> Pool::request_slots(const templates::Template& home, const Owner& owner,
                                                 std::optional<Millis> wait, SlotRequest slot_request) {
  const WaiterId waiter = ++last_waiter_;
  const io::Promise<std::vector<Lease>> granted(loop_, [this, waiter] { cancel(waiter); });
  slot_waiters_.emplace(waiter, granted);
  state_.request_slots(index_of(home), waiter, wait.value_or(config_.limits.wait), slot_request, Clock::now(), owner);
  settle();
  return granted.task();
}

io::Task<> Pool::start_in(Lease& lease, OwnStart how) {
  const SlotId slot = lease.slot();
  if (!state_.is_requested(slot)) throw Failure(stopped_for_shutdown());
  launch(state_.pool_of(slot), slot, how.name, how.from, nullptr, how.volumes);
  slots_.at(slot).settings = lease.settings;
  lease.machine = slots_.at(slot).machine;
  const io::Task<> starting = start(slot, how.memory, how.before_processes);
  co_await starting;
}

Lease Pool::take_over(const templates::Template& home, const std::string& name,
                      std::shared_ptr<const machine::Origin> origin, vmm::SurvivingVmm survivor) {
  const size_t pool = index_of(home);
  const SlotId slot = state_.add_leased(pool, origin->hardware().memory + kMemoryAllowance);
  Lease lease = lease_of(slot);
  const auto make_vmm = [&, backend = origin->backend](vmm::Vmm::OnExit on_exit) {
    return backend->take_over(runtime(), std::move(survivor), std::move(on_exit));
  };
  add_machine(pool, slot, name, make_vmm, std::move(origin));
  lease.machine = slots_.at(slot).machine;
  return lease;
}

Lease Pool::lease_of(SlotId slot) {
  Lease lease(*this, slot);
  lease.timings = pools_[state_.pool_of(slot)].timings;
  if (const auto found = slots_.find(slot); found != slots_.end()) {
    lease.machine = found->second.machine;
    lease.settings = found->second.settings;
  }
  return lease;
}

void Pool::cancel(WaiterId waiter) {
  waiters_.erase(waiter);
  slot_waiters_.erase(waiter);
  state_.cancel(waiter);
  settle_after_replies();  // it may have held others up
}

void Pool::release(SlotId slot, const Error& why) {
  if (!state_.is_leased(slot) && !state_.is_requested(slot)) return;
  if (const auto found = slots_.find(slot); found != slots_.end()) found->second.ending = why;
  state_.release(slot);
  settle();
}

// Refill takes system calls and wakes threads, and a caller who has a sandbox should not wait for that.
void Pool::settle_after_replies() {
  if (std::exchange(settle_due_, true)) return;
  loop_.post_after_output(lifetime_.guard([this] {
    settle_due_ = false;
    settle();
  }));
}

// Callbacks may come back into the pool. They only add actions, which the outermost call then performs.
void Pool::settle() {
  if (std::exchange(settling_, true)) return;
  while (true) {
    budget_reserves();
    io::contain([&] { state_.advance(Clock::now()); });  // the meter's next round tries again
    const auto action = state_.next_action();
    if (!action) break;
    bool performed = false;
    io::contain([&] {
      perform(*action);
      performed = true;
    });
    // Or the machine would hold its slot for good.
    const Action::Kind kind = action->kind;
    if (!performed && (kind == Action::Kind::launch || kind == Action::Kind::start || kind == Action::Kind::prime))
      state_.failed(action->slot, "the daemon failed to start it; see its log", Clock::now());
  }
  settling_ = false;
  if (anybody_waits()) hurry();

  auto next = state_.next_wakeup();
  // While refill runs, more callers are likely. With the timer set already, a hit costs no system call.
  if (state_.refilling()) next = std::min(next.value_or(TimePoint::max()), Clock::now() + PoolState::kRefillDelay);
  if (!next || (wakeup_at_ && *wakeup_at_ <= *next)) return;
  wakeup_at_ = next;
  wakeup_.at(*next, [this] {
    wakeup_at_.reset();
    settle();
  });
}

void Pool::perform(const Action& action) {
  const SlotId slot = action.slot;
  switch (action.kind) {
    case Action::Kind::launch: {
      const templates::Template& from = *pools_[action.pool].of;
      return launch(action.pool, slot, new_sandbox_id(), from.loaded.value(),
                    from.forks ? from.forks->take(state_.counts(action.pool).total()) : nullptr);
    }
    case Action::Kind::start:
      yield_cpu(slot, true);
      return tasks_.spawn(or_lose(slot, start(slot, machine::Memory::copied)));
    case Action::Kind::grant_slots:
      return grant_slots(action);
    case Action::Kind::prime:
      return tasks_.spawn(or_lose(slot, prime(slot)));
    case Action::Kind::grant:
      return grant(slot, action.waiter, action.hit);
    case Action::Kind::refuse:
      if (const auto waiter = waiters_.extract(action.waiter)) waiter.mapped().set(action.error);
      if (const auto waiter = slot_waiters_.extract(action.waiter)) waiter.mapped().set(action.error);
      return;
    case Action::Kind::stop:
      return tasks_.spawn(stop(slot));
  }
}

void Pool::grant(SlotId slot, WaiterId waiter, bool hit) {
  const auto node = waiters_.extract(waiter);
  if (!node) return state_.release(slot);  // it has been cancelled
  yield_cpu(slot, false);
  Lease lease = lease_of(slot);
  lease.warm = hit;
  node.mapped().set(std::move(lease));
}

void Pool::grant_slots(const Action& action) {
  std::vector<Lease> leases;
  leases.reserve(action.count);
  for (uint32_t i = 0; i < action.count; ++i) leases.push_back(lease_of(action.slot + i));
  if (const auto waiter = slot_waiters_.extract(action.waiter)) waiter.mapped().set(std::move(leases));
}

void Pool::shut_down() {
  shutting_down_ = true;
  state_.shut_down();
  settle();
}

io::Task<> Pool::finish_stopping() {
  const auto is_stopping = [this](const auto& slot) { return state_.phase(slot.first) == Phase::stopping; };
  while (std::ranges::any_of(slots_, is_stopping)) co_await machine_stopped_.wait();
}

io::Task<> Pool::close() {
  while (state_.machines() > 0) co_await machine_stopped_.wait();
  co_await meter_.close();
  co_await tasks_.close(stopped_for_shutdown());
}

Error Pool::stopped_for_shutdown() {
  return {Code::shutting_down, "the sandbox was stopped, as the daemon is shutting down"};
}

}  // namespace sandpool::pool
