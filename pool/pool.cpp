#include "pool/pool.h"

#include <algorithm>

#include "core/ids.h"
#include "core/log.h"

namespace sandpool::pool {
namespace {

constexpr size_t kMostBuilders = 4;
constexpr size_t kWorkers = 4;
constexpr Millis kLongestRebuildDelay = std::chrono::minutes(10);

void add_traffic(io::Channel::Counters& total, const Sandbox& sandbox) {
  if (!sandbox.agent()) return;
  const io::Channel::Counters more = sandbox.agent()->counters();
  total.frames_sent += more.frames_sent;
  total.writes += more.writes;
  total.lane_bytes += more.lane_bytes;
}

}  // namespace

Pool::Pool(io::Loop& loop, const Config& config, const vmm::Choices& backends, std::string folder)
    : loop_(loop),
      config_(config),
      backends_(backends),
      folder_(std::move(folder)),
      state_(config.limits.parallel_starts > 0 ? config.limits.parallel_starts : io::usable_cores(),
             config.limits.queue),
      memory_budget_(config.limits.memory > 0 ? config.limits.memory : io::host_memory() / 2),
      wakeup_(loop),
      sources_(config.templates.size()),
      builders_(loop, std::min(config.templates.size(), kMostBuilders)),
      workers_(loop, kWorkers),
      meter_(loop, {.list =
                        [this] {
                          Meter::Gauges machines;
                          for (const auto& [id, slot] : slots_) {
                            if (state_.phase(id) != Phase::warm)
                              machines.emplace_back(id, slot.sandbox->machine().gauge());
                          }
                          return machines;
                        },
                    .on_reading =
                        [this](SlotId id, const io::Usage& usage) {
                          if (const auto found = slots_.find(id); found != slots_.end())
                            found->second.reading = Meter::next(found->second.reading, usage);
                        },
                    .on_round = [this] { on_metered(); }}) {
  if (const std::string problem = io::yield_problem(); !problem.empty()) log::info(problem);

  for (size_t pool = 0; pool < sources_.size(); ++pool) {
    const TemplateConfig& one = settings(pool);
    build(state_.add_pool(one.name, {one.warm, one.warm_max, backend(pool).starts_ahead() ? one.spare : 0, one.max,
                                     config.limits.shrink_after}));
  }
}

Pool::~Pool() { draining_ = true; }

size_t Pool::find(const std::string& template_name) const {
  std::vector<std::string_view> names;
  for (const TemplateConfig& one : config_.templates) {
    if (one.name == template_name) return names.size();
    names.push_back(one.name);
  }
  throw Failure(Code::not_found,
                cat("there is no template ", quote(template_name), "; ", suggest(template_name, names)));
}

std::vector<Pool::Report> Pool::reports() const {
  std::vector<Report> all;
  for (const Source& source : sources_) {
    all.push_back({state_.counts(all.size()),
                   source.built      ? "ready"
                   : source.building ? "building"
                                     : "failed",
                   source.step, &source.timings, state_.refill_time(all.size()), source.past_traffic,
                   &backend(all.size()), source.built ? source.built->snapshot.get() : nullptr});
  }
  for (const auto& [id, slot] : slots_) {
    all[slot.pool].memory += slot.reading.usage.memory;
    add_traffic(all[slot.pool].traffic, *slot.sandbox);
  }
  return all;
}

void Pool::build(size_t pool) {
  sources_[pool].building = true;
  sources_[pool].failure.reset();
  const auto show = lifetime_.guard([this, pool](const std::string& step) {
    log::info("building template", {{"template", settings(pool).name}, {"step", step}});
    sources_[pool].step = step;
  });
  auto built = std::make_shared<Template>();
  builders_.run(
      [this, pool, built, show] {
        const auto progress = [&](std::string_view step) {
          loop_.post([show = show, step = std::string(step)]() mutable { show(step); });
        };
        *built = prepare_template(config_.cache_dir, settings(pool), backend(pool), {draining_, progress});
      },
      lifetime_.guard([this, pool, built](const Status& status) {
        status.ok() ? on_built(pool, std::move(*built)) : on_built(pool, status.error());
      }));
}

void Pool::on_built(size_t pool, Result<Template> result) {
  Source& source = sources_[pool];
  const std::string& name = settings(pool).name;
  source.building = false;
  source.step.clear();
  if (draining_) return;
  if (result.ok()) {
    log::info("template ready", {{"template", name}});
    source.built = std::move(result.value());
    state_.template_ready(pool);
  } else {
    log::error(
        "template failed",
        {{"template", name}, {"error", result.error().message}, {"retry_in", format_duration(source.retry_delay)}});
    source.failure = {Code::template_failed, cat("template ", name, " could not be built: ", result.error().message)};
    source.retry = std::make_unique<io::Timer>(loop_);
    source.retry->after(source.retry_delay, [this, pool] { build(pool); });
    source.retry_delay = std::min(source.retry_delay * 2, kLongestRebuildDelay);
    state_.template_failed(pool, *source.failure);
  }
  settle();
}

void Pool::acquire(size_t pool, WaiterId waiter, std::optional<Millis> wait, std::function<void(Result<Grant>)> done) {
  const Source& source = sources_.at(pool);
  if (source.failure) return done(*source.failure);
  const TimePoint now = Clock::now();
  const Millis usual = source.built ? config_.limits.wait : std::max(kBuildWait, config_.limits.wait);
  const bool hit = !settling_ && !draining_ && state_.counts(pool).in(Phase::warm) > 0;
  waiters_.emplace(waiter, Waiter{std::move(done), now});
  state_.acquire(pool, waiter, wait.value_or(usual), now);
  if (!hit) return settle();
  settling_ = true;
  while (const auto action = state_.next_action()) perform(*action);
  settling_ = false;
  const bool can_wait =
      state_.counts(pool).in(Phase::warm) > 0 && wakeup_at_ && *wakeup_at_ <= now + PoolState::kRefillDelay;
  if (!can_wait) settle_after_replies();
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
  waiters_.erase(waiter);
  state_.cancel(waiter);
}

void Pool::release(SlotId slot, const Error& why) {
  slots_.at(slot).leased = false;
  slots_.at(slot).ending = why;
  state_.release(slot);
  settle();
}

void Pool::drain() {
  draining_ = true;
  for (Source& source : sources_) source.retry.reset();
  state_.drain();
  settle();
}

bool Pool::idle() const { return state_.machines() == 0 && std::ranges::none_of(sources_, &Source::building); }

// Callbacks may come back into the pool. They only add actions, which the outermost call then performs.
void Pool::settle() {
  if (std::exchange(settling_, true)) return;
  while (true) {
    budget_reserves();
    state_.advance(Clock::now());
    const auto action = state_.next_action();
    if (!action) break;
    perform(*action);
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
    case Action::Kind::launch:
      return launch(action.pool, slot);
    case Action::Kind::start:
      slots_.at(slot).started = Clock::now();
      yield_cpu(slot, true);
      return slots_.at(slot).sandbox->start(config_.batching);
    case Action::Kind::prime:
      priming_[slot] = false;
      return slots_.at(slot).sandbox->run_script(settings(action.pool), settings(action.pool).prime,
                                                 config_.limits.start_timeout, [this, slot] { on_primed(slot); });
    case Action::Kind::grant:
      if (const auto waiter = waiters_.extract(action.waiter)) {
        Slot& granted = slots_.at(slot);
        granted.leased = true;
        yield_cpu(slot, false);
        sources_[action.pool].timings.acquire.add(Clock::now() - waiter.mapped().since);
        return waiter.mapped().done(Grant{slot, granted.sandbox.get(), action.hit, backend(action.pool).isolation()});
      }
      return state_.release(slot);  // an earlier action's callback cancelled it
    case Action::Kind::refuse:
      if (const auto waiter = waiters_.extract(action.waiter)) waiter.mapped().done(action.error);
      return;
    case Action::Kind::stop:
      return stop(slot);
  }
}

void Pool::launch(size_t pool, SlotId slot) {
  const std::string id = new_sandbox_id();
  const auto restore = [&](vmm::Machine::Events events) {
    return sources_[pool].built->snapshot->restore({loop_, workers_}, cat(folder_, "/", id), std::move(events));
  };
  slots_[slot] = {.pool = pool,
                  .sandbox = std::make_unique<Sandbox>(
                      loop_, id, config_.limits, restore,
                      Sandbox::Events{[this, slot] { on_restored(slot); },
                                      [this, pool, slot](const std::string& why) { lose(pool, slot, why); }}),
                  .reading = {.taken = Clock::now()}};
  yield_cpu(slot, true);
}

void Pool::on_restored(SlotId slot) {
  Slot& restored = slots_.at(slot);
  log::debug("sandbox restored", {{"sandbox", restored.sandbox->id()}, {"ms", elapsed(restored.started).count()}});
  sources_[restored.pool].timings.restore.add(Clock::now() - restored.started);
  restored.reading = {restored.sandbox->machine().gauge()(), 0, Clock::now()};
  state_.restored(slot);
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
  Slot& stopping = slots_.at(slot);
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
  uint64_t left = memory_budget_;
  for (const auto& [id, slot] : slots_) {
    if (slot.leased || slot.started == TimePoint()) left -= std::min(left, slot.reading.usage.memory);
  }
  state_.set_memory_for_reserves(left);
}

void Pool::on_metered() {
  for (const auto& [slot, since] : std::map(yielding_)) {
    if (elapsed(since) >= kLongestYield) yield_cpu(slot, false);
  }
  settle();
}

void Pool::lose(size_t pool, SlotId slot, const std::string& reason) {
  Slot& lost = slots_.at(slot);
  const std::string& id = lost.sandbox->id();
  log::warning("sandbox lost", {{"sandbox", id}, {"template", settings(pool).name}, {"reason", reason}});
  lost.ending = {Code::sandbox_lost, cat("sandbox ", id, " is lost; acquire another. The cause: ", reason)};
  if (std::exchange(lost.leased, false) && on_lost_) on_lost_(id, lost.ending);
  state_.failed(slot, reason, Clock::now());
  settle();
}

}  // namespace sandpool::pool
