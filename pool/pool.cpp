#include "pool/pool.h"

#include <algorithm>

#include "core/ids.h"
#include "core/logs/log.h"
#include "protocol/workspaces.h"

namespace sandpool::pool {
namespace {

/// For this long after a miss, callers count as outrunning the refill. Priming then costs more than it saves, unless
/// it translates code that the caller's command would need anyway.
constexpr Millis kOutrunFor{1000};

/// All these threads spend much of their time waiting: for the jailer, for a VMM, or for the kernel to free things.
size_t workers_for_cores() { return std::clamp<size_t>(2 * size_t{io::usable_cores()}, 4, 128); }

/// A back end that starts nothing ahead spends a part of each start waiting for its own processes.
uint32_t starts_for_cores(const vmm::Choices& backends) {
  const bool waits = std::ranges::none_of(backends, [](const vmm::Choice& one) { return one.backend->starts_ahead(); });
  return (waits ? 2 : 1) * io::usable_cores();
}

void add_traffic(channel::Channel::Counters& total, const machine::Machine& sandbox) {
  if (!sandbox.agent()) return;
  const channel::Channel::Counters more = sandbox.agent()->counters();
  total.frames_sent += more.frames_sent;
  total.writes += more.writes;
  total.lane_bytes += more.lane_bytes;
}

}  // namespace

Pool::Pool(io::Loop& loop, const Config& config, const vmm::Choices& backends, std::string folder)
    : loop_(loop),
      config_(config),
      folder_(std::move(folder)),
      disk_(loop, folder_),
      state_(config.limits.parallel_starts > 0 ? config.limits.parallel_starts : starts_for_cores(backends),
             config.limits.queue),
      wakeup_(loop),
      sources_(loop, config, folder_, [this](size_t pool) { on_template_outcome(pool); }),
      launches_(loop, workers_for_cores()),
      saves_(loop, workers_for_cores()),
      teardowns_(loop, workers_for_cores()),
      meter_(loop, {.list =
                        [this] {
                          machine::Meter::Gauges machines;
                          for (const auto& [id, slot] : slots_) {
                            if (state_.phase(id) != Phase::warm)
                              machines.emplace_back(id, slot.sandbox->machine().gauge());
                          }
                          return machines;
                        },
                    .on_reading =
                        [this](SlotId id, const io::Usage& usage) {
                          if (const auto found = slots_.find(id); found != slots_.end())
                            found->second.reading = machine::Meter::next(found->second.reading, usage);
                        },
                    .on_round = [this] { on_metered(); }}) {
  if (const std::string problem = io::yield_problem(); !problem.empty()) log::info(problem);
  reconfigure(backends);
}

void Pool::reconfigure(const vmm::Choices& backends) {
  backends_ = backends;
  memory_budget_ = config_.limits.memory > 0 ? config_.limits.memory : io::host_memory() / 4 * 3;
  state_.set_memory_limit(memory_budget_);
  state_.set_queue_limit(config_.limits.queue);
  for (size_t i = 0; i < backends.size(); ++i) {
    templates::Version version = sources_.from_config(config_.templates[i], backends[i].backend);
    const auto pool = sources_.configured(config_.templates[i].name);
    pool ? replace_template(*pool, std::move(version)) : add_template(std::move(version));
  }
  for (size_t pool = 0; pool < sources_.size(); ++pool) {
    const templates::Template& source = sources_[pool];
    if (source.forks && source.forks->reconfigure()) renew_reserve(pool);
    if (source.retired || source.owner) continue;
    if (std::ranges::count(config_.templates, source.settings->name, &TemplateConfig::name) == 0) retire_template(pool);
  }
  settle();
}

Pool::Grant::~Grant() {
  try {
    if (slot_ != 0) pool_.release(slot_, {Code::sandbox_lost, "nobody took the sandbox"});
  } catch (const std::exception& exception) {
    log::warning("cannot release a sandbox", {{"error", exception.what()}});
  }
}

Sizes Pool::sizes_of(const templates::Version& version) const {
  const TemplateConfig& settings = *version.settings;
  return {settings.warm, settings.warm_max,           settings.spare,
          settings.max,  config_.limits.shrink_after, version.kind != "configured"};
}

void Pool::add_template(templates::Version version, std::optional<Owner> owner) {
  const size_t pool = state_.add_pool(version.settings->name, sizes_of(version));
  sources_.add(pool, std::move(version), std::move(owner));
}

void Pool::replace_template(size_t pool, templates::Version version) {
  state_.resize(pool, sizes_of(version));
  sources_.replace(pool, std::move(version));
}

void Pool::retire_template(size_t pool) {
  sources_.retire(pool);
  state_.retire(pool, {Code::not_found, cat("template ", sources_[pool].settings->name, " was deleted")});
  settle();
}

std::vector<Pool::Report> Pool::reports(const Owner& owner) const {
  std::vector<Report> all;
  for (size_t pool = 0; pool < sources_.size(); ++pool) {
    all.push_back({state_.counts(pool), &sources_[pool], state_.refill_time(pool), sources_[pool].past_traffic,
                   state_.blocked(pool)});
  }
  for (const auto& [id, slot] : slots_) {
    all[slot.pool].memory += slot.reading.usage.memory;
    add_traffic(all[slot.pool].traffic, *slot.sandbox);
  }
  std::erase_if(all, [&](const Report& report) { return !report.source->visible_to(owner); });
  return all;
}

void Pool::renew_reserve(size_t pool) {
  state_.template_ready(pool, sources_[pool].built.value().origin->hardware().memory + kMemoryAllowance);
}

void Pool::on_template_outcome(size_t pool) {
  const std::optional<Error>& failure = sources_[pool].failure;
  failure ? state_.template_failed(pool, *failure) : renew_reserve(pool);
  if (const std::string why = state_.blocked(pool); !why.empty())
    log::warning("template can give no sandbox", {{"template", sources_[pool].settings->name}, {"reason", why}});
  settle();
}

const Pool::Slot& Pool::leased(SlotId slot) const {
  const auto found = slots_.find(slot);
  if (found == slots_.end()) throw Failure(Code::sandbox_lost, "the sandbox has ended");
  if (!found->second.leased) throw Failure(found->second.ending);
  return found->second;
}

void Pool::note_workspace(SlotId slot, store::Pin workspace) {
  auto settings = std::make_shared<TemplateConfig>(*leased(slot).settings);
  settings->cwd = protocol::kWorkspaceFolder;
  slots_.at(slot).settings = std::move(settings);
  slots_.at(slot).workspace = std::move(workspace);
}

std::optional<Pool::Grant> Pool::take_warm(size_t pool) {
  const TimePoint now = Clock::now();
  const auto slot = state_.take_warm(pool, now);
  if (!slot) return {};
  slots_.at(*slot).leased = true;
  const bool can_wait =
      state_.counts(pool).in(Phase::warm) > 0 && wakeup_at_ && *wakeup_at_ <= now + PoolState::kRefillDelay;
  if (!can_wait) settle_after_replies();
  return Grant(*this, *slot, true);
}

void Pool::acquire(size_t pool, const Owner& owner, WaiterId waiter, std::optional<Millis> wait, OnGrant done) {
  const templates::Template& source = sources_[pool];
  if (source.failure && !source.built) return done(*source.failure);
  if (auto hit = take_warm(pool)) return done(std::move(*hit));
  sources_.note_miss(pool);
  const TimePoint now = Clock::now();
  const Millis usual = source.built ? config_.limits.wait : std::max(kBuildWait, config_.limits.wait);
  waiters_.emplace(waiter, std::move(done));
  state_.acquire(pool, waiter, wait.value_or(usual), now, owner);
  settle();
}

void Pool::reserve(size_t pool, const Owner& owner, WaiterId waiter, std::optional<Millis> wait, Placement rooms,
                   OnRooms done) {
  state_.place(pool, waiter, wait.value_or(config_.limits.wait), rooms, Clock::now(), owner);
  room_waiters_.emplace(waiter, std::move(done));
  settle();
}

void Pool::start_in(Grant room, const std::string& id, std::shared_ptr<const TemplateConfig> settings,
                    const templates::LoadedSnapshot& from, machine::Memory memory, OnGrant done) {
  const SlotId slot = room.take();
  if (!state_.is_restoring(slot)) return done(Slot().ending);
  launch(state_.pool_of(slot), slot, id, from);
  slots_.at(slot).settings = std::move(settings);
  waiters_.emplace(slots_.at(slot).placed_for = new_waiter(), std::move(done));
  start(slot, memory);
}

// Refill takes system calls and wakes threads, and a caller who has a sandbox should not wait for that.
void Pool::settle_after_replies() {
  if (std::exchange(settle_due_, true)) return;
  loop_.post_after_output(lifetime_.guard([this] {
    settle_due_ = false;
    settle();
  }));
}

void Pool::cancel(WaiterId waiter) {
  if (waiters_.erase(waiter) + room_waiters_.erase(waiter) == 0) return;
  state_.cancel(waiter);
  settle_after_replies();  // it may have held others up
}

void Pool::release(SlotId slot, const Error& why) {
  const auto found = slots_.find(slot);
  if (found == slots_.end() ? !state_.is_restoring(slot) : !std::exchange(found->second.leased, false)) return;
  if (found != slots_.end()) found->second.ending = why;
  state_.release(slot);
  settle();
}

void Pool::drain() {
  draining_ = true;
  sources_.stop();
  state_.drain();
  settle();
}

bool Pool::is_stopping_any() const {
  return std::ranges::any_of(slots_, [this](const auto& slot) { return state_.phase(slot.first) == Phase::stopping; });
}

bool Pool::idle() const { return state_.machines() == 0 && !sources_.building() && networks_.idle(); }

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
    // Or the machine would hold its place for good.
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
      const templates::Template& source = sources_[action.pool];
      return launch(action.pool, slot, new_sandbox_id(), source.built.value(),
                    source.forks ? source.forks->take(state_.counts(action.pool).total()) : nullptr);
    }
    case Action::Kind::start:
      yield_cpu(slot, true);
      return start(slot);
    case Action::Kind::place:
      return give_rooms(action);
    case Action::Kind::prime: {
      const templates::Template& source = sources_[action.pool];
      machine::Machine& sandbox = *slots_.at(slot).sandbox;
      const io::Task done = [this, slot] { on_primed(slot); };
      const bool translates = !sandbox.machine().is_fork() && source.isolation == "emulated";
      priming_[slot] = !translates && Clock::now() < source.last_miss + kOutrunFor;
      if (priming_[slot]) return done();
      // Its server has run the template's own commands. The usual ones make it copy the pages that any command changes.
      if (sandbox.machine().is_fork()) {
        const auto commands = source.settings->prime.empty() ? source.settings->prime : TemplateConfig().prime;
        return sandbox.rehearse(*source.settings, commands, false, {}, done);
      }
      // A tenant may have removed anything from the checkpoint behind a template of its own.
      return sandbox.run_script(*source.settings, machine::Machine::Script::prime, {}, done, source.owner.has_value());
    }
    case Action::Kind::grant:
      return grant(slot, action.waiter, action.hit);
    case Action::Kind::refuse:
      if (const auto waiter = waiters_.extract(action.waiter)) waiter.mapped()(action.error);
      if (const auto waiter = room_waiters_.extract(action.waiter)) waiter.mapped()(action.error);
      return;
    case Action::Kind::stop:
      return stop(slot);
  }
}

void Pool::launch(size_t pool, SlotId slot, const std::string& id, const templates::LoadedSnapshot& from,
                  const vmm::Snapshot* server) {
  // A sandbox that is rolled back has two machines for a moment.
  const std::string folder = cat(folder_, "/", state_.phase(slot) == Phase::restoring ? new_sandbox_id() : id);
  const auto restore = [&](vmm::Vmm::Events events) {
    return (server != nullptr ? *server : *from.snapshot)
        .restore({loop_, launches_, saves_, teardowns_}, folder, std::move(events));
  };
  slots_[slot] = {.pool = pool,
                  .sandbox = std::make_unique<machine::Machine>(
                      loop_, id, config_.limits, restore,
                      machine::Machine::Events{[this, slot] { on_restored(slot); },
                                               [this, pool, slot](const std::string& why) { lose(pool, slot, why); },
                                               [this] { return disk_.look().full; }}),
                  .settings = sources_[pool].settings,
                  .origin = from.origin,
                  .reading = {.taken = Clock::now()}};
  yield_cpu(slot, state_.phase(slot) != Phase::restoring);
}

void Pool::start(SlotId slot, machine::Memory memory) {
  slots_.at(slot).started = Clock::now();
  slots_.at(slot).sandbox->start(config_.batching, memory, slots_.at(slot).settings->after_copy);
}

void Pool::give_rooms(const Action& action) {
  std::vector<Grant> rooms;
  rooms.reserve(action.count);
  for (uint32_t i = 0; i < action.count; ++i) rooms.emplace_back(*this, action.slot + i, false);
  if (const auto waiter = room_waiters_.extract(action.waiter)) waiter.mapped()(std::move(rooms));
}

void Pool::grant(SlotId slot, WaiterId waiter, bool hit) {
  const auto node = waiters_.extract(waiter);
  if (!node) return state_.release(slot);  // it has been cancelled
  slots_.at(slot).leased = true;
  yield_cpu(slot, false);
  node.mapped()(Grant(*this, slot, hit));
}

void Pool::on_restored(SlotId slot) {
  Slot& restored = slots_.at(slot);
  log::debug("sandbox restored", {{"sandbox", restored.sandbox->id()}, {"ms", elapsed(restored.started).count()}});
  sources_[restored.pool].timings.restore.add(Clock::now() - restored.started);
  restored.reading = {restored.sandbox->machine().gauge()(), 0, Clock::now()};
  state_.restored(slot);
  if (restored.placed_for != 0) grant(slot, restored.placed_for, false);
  settle();
}

void Pool::on_primed(SlotId slot) {
  Slot& primed = slots_.at(slot);
  primed.reading = {primed.sandbox->machine().gauge()(), 0, Clock::now()};
  if (const auto cut_short = priming_.extract(slot); cut_short && !cut_short.mapped())
    state_.measured(primed.pool, elapsed(primed.started), primed.reading.usage.memory);
  yield_cpu(slot, false);  // now, so that a warm acquire need not
  state_.primed(slot);
  settle();
}

void Pool::stop(SlotId slot) {
  if (!slots_.contains(slot)) return state_.stopped(slot);  // it was never launched
  Slot& stopping = slots_.at(slot);
  if (const auto waiter = waiters_.extract(stopping.placed_for)) waiter.mapped()(stopping.ending);
  add_traffic(sources_[stopping.pool].past_traffic, *stopping.sandbox);
  priming_.erase(slot);
  yield_cpu(slot, !draining_);
  stopping.sandbox->stop(stopping.ending, [this, slot] {
    slots_.erase(slot);
    yielding_.erase(slot);
    state_.stopped(slot);
    settle();
  });
}

void Pool::yield_cpu(SlotId slot, bool yielding) {
  yielding = yielding && !anybody_waits();
  slots_.at(slot).sandbox->machine().yield_cpu(yielding);
  yielding ? void(yielding_[slot] = Clock::now()) : void(yielding_.erase(slot));
}

bool Pool::anybody_waits() const {
  for (size_t pool = 0; pool < sources_.size(); ++pool) {
    if (state_.counts(pool).waiting > 0) return true;
  }
  return false;
}

// Starts and workers are shared by all pools, so a caller may be waiting behind any machine.
void Pool::hurry() {
  while (!yielding_.empty()) yield_cpu(SlotId{yielding_.begin()->first}, false);
  std::vector<uint32_t> promised(sources_.size());
  for (auto& [id, cut_short] : priming_) {
    const Slot& slot = slots_.at(id);
    const PoolCounts& counts = state_.counts(slot.pool);
    if (counts.in(Phase::starting) + promised[slot.pool]++ >= counts.waiting) continue;
    slot.sandbox->cut_script_short();
    cut_short = true;
  }
}

void Pool::budget_reserves() {
  uint64_t left = state_.free_memory() - std::min(state_.free_memory(), shared_memory_);
  for (size_t pool = 0; pool < sources_.size(); ++pool) {
    for (const SlotId id : state_.spares(pool)) {
      if (const auto spare = slots_.find(id); spare != slots_.end())
        left -= std::min(left, spare->second.reading.usage.memory);
    }
  }
  state_.set_memory_for_reserves(left);
}

// Charges leave out an unpacked checkpoint, gVisor's files, and an emulator that translates unusually much code.
void Pool::keep_within_memory() {
  uint64_t held = 0;
  uint64_t uncharged = 0;
  std::pair<uint64_t, SlotId> furthest_over;
  std::set<const templates::Origin*> origins;
  for (const auto& [id, slot] : slots_) {
    if (!slot.leased) continue;
    const uint64_t own = slot.reading.usage.memory;
    const uint64_t over = own - std::min(own, state_.charge_of(id));
    held += own;
    uncharged += over + (origins.insert(slot.origin.get()).second ? slot.origin->shared_bytes : 0);
    furthest_over = std::max(furthest_over, {over, id});
  }
  state_.set_uncharged_memory(uncharged);
  memory_ceiling_ = held <= memory_budget_ ? memory_budget_ : std::max(memory_budget_, memory_ceiling_);
  const auto [over, id] = furthest_over;
  if (held <= memory_ceiling_ || over == 0) return;
  lose(slots_.at(id).pool, id,
       cat("all sandboxes together passed limits.memory, which is ", format_size(memory_ceiling_), ", and it held ",
           format_size(over), " more than its share; raise that limit, or its template's memory"));
}

void Pool::on_metered() {
  keep_within_memory();
  for (const auto& [slot, since] : std::map(yielding_)) {
    if (elapsed(since) >= kLongestYield) yield_cpu(slot, false);
  }
  settle();
}

void Pool::lose(size_t pool, SlotId slot, const std::string& reason) {
  Slot& lost = slots_.at(slot);
  const std::string& id = lost.sandbox->id();
  const bool restoring = state_.phase(slot) == Phase::restoring;
  log::warning(restoring ? "sandbox did not start" : "sandbox lost",
               {{"sandbox", id}, {"template", sources_[pool].settings->name}, {"reason", reason}});
  lost.ending = {Code::sandbox_lost,
                 restoring ? reason : cat("sandbox ", id, " is lost; acquire another. The cause: ", reason)};
  if (std::exchange(lost.leased, false) && on_lost_) on_lost_(id, slot, lost.ending);
  state_.failed(slot, reason, Clock::now());
  settle();
}

}  // namespace sandpool::pool
