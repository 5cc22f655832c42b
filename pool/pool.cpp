#include "pool/pool.h"

#include <sched.h>

#include <algorithm>

#include "core/ids.h"
#include "core/log.h"

namespace sandpool::pool {
namespace {

constexpr size_t kMostBuilders = 4;
constexpr size_t kWorkers = 4;
constexpr Millis kLongestRebuildDelay = std::chrono::minutes(10);

uint32_t parallel_starts(const Limits& limits) {
  cpu_set_t allowed;
  if (limits.parallel_starts > 0) return limits.parallel_starts;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                             : std::max(1U, std::thread::hardware_concurrency());
}

}  // namespace

Pool::Pool(io::Loop& loop, const Config& config, const vmm::Backend& backend, std::string folder)
    : loop_(loop),
      config_(config),
      backend_(backend),
      folder_(std::move(folder)),
      state_(parallel_starts(config.limits), config.limits.queue),
      wakeup_(loop),
      sources_(config.templates.size()),
      builders_(loop, std::min(config.templates.size(), kMostBuilders)),
      workers_(loop, kWorkers) {
  for (const TemplateConfig& one : config.templates) build(state_.add_pool(one.name, one.warm, one.max));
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
                   source.step});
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
        *built = prepare_template(config_.cache_dir, settings(pool), backend_, {draining_, progress});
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
  waiters_.emplace(waiter, std::move(done));
  const Millis usual = source.built ? config_.limits.wait : std::max(kBuildWait, config_.limits.wait);
  state_.acquire(pool, waiter, wait.value_or(usual), Clock::now());
  settle();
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
    state_.advance(Clock::now());
    const auto action = state_.next_action();
    if (!action) break;
    perform(*action);
  }
  settling_ = false;

  const auto next = state_.next_wakeup();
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
    case Action::Kind::start:
      return start(action.pool, slot);
    case Action::Kind::prime:
      return slots_.at(slot).sandbox->run_script(settings(action.pool), settings(action.pool).prime,
                                                 config_.limits.start_timeout, [this, slot] {
                                                   state_.primed(slot);
                                                   settle();
                                                 });
    case Action::Kind::grant:
      if (const auto waiter = waiters_.extract(action.waiter)) {
        slots_.at(slot).leased = true;
        return waiter.mapped()(Grant{slot, slots_.at(slot).sandbox.get(), action.hit});
      }
      return state_.release(slot);  // an earlier action's callback cancelled it
    case Action::Kind::refuse:
      if (const auto waiter = waiters_.extract(action.waiter)) waiter.mapped()(action.error);
      return;
    case Action::Kind::stop:
      return slots_.at(slot).sandbox->stop(slots_.at(slot).ending, [this, slot] {
        slots_.erase(slot);
        state_.stopped(slot);
        settle();
      });
  }
}

void Pool::start(size_t pool, SlotId slot) {
  const std::string id = new_sandbox_id();
  const auto restore = [&](vmm::Machine::Events events) {
    return sources_[pool].built->snapshot->restore({loop_, workers_}, cat(folder_, "/", id), std::move(events));
  };
  const auto on_ready = [this, slot, id, began = Clock::now()] {
    log::debug("sandbox restored", {{"sandbox", id}, {"ms", elapsed(began).count()}});
    state_.restored(slot);
    settle();
  };
  slots_[slot].sandbox = std::make_unique<Sandbox>(
      loop_, id, config_.limits, restore,
      Sandbox::Events{on_ready, [this, pool, slot](const std::string& why) { lose(pool, slot, why); }});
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
