#include "templates/registry.h"

#include <algorithm>

#include "core/logs/log.h"
#include "templates/configured.h"
#include "templates/snapshots.h"

namespace sandpool::templates {
namespace {

constexpr size_t kMostBuilders = 4;
constexpr Millis kFirstRebuildDelay = std::chrono::seconds(5);
constexpr Millis kLongestRebuildDelay = std::chrono::minutes(10);
constexpr Millis kShortestDoze{200};
/// So a reload of `limits.sleep_after` is noticed.
constexpr Millis kLongestDoze = std::chrono::seconds(10);

bool gives_the_same(const Definition& one, const Definition& other) {
  const auto without_counts = [](TemplateConfig settings) {
    settings.warm = settings.warm_max = settings.spare = settings.max = 0;
    settings.max_was_given = settings.memory_was_given = false;
    return settings;
  };
  return without_counts(*one.settings) == without_counts(*other.settings);
}

}  // namespace

Registry::Registry(io::Loop& loop, const Config& config, supervisor::Supervisor& supervisor, std::string folder)
    : loop_(loop),
      config_(config),
      supervisor_(supervisor),
      folder_(std::move(folder)),
      builders_(loop, kMostBuilders),
      tasks_(loop) {}

void Registry::configure(const vmm::Choices& backends) {
  backends_ = backends;
  for (size_t i = 0; i < backends.size(); ++i) {
    Version version = configured_version(config_.templates[i], backends[i].backend);
    const auto old = configured(config_.templates[i].name);
    old ? replace(old, std::move(version)) : add(std::move(version));
  }
  for (const auto& one : std::vector(all_)) {
    if (one->forks && one->forks->reconfigure()) observer_->on_ready(*one);
    if (!one->owner && std::ranges::count(config_.templates, one->name(), &TemplateConfig::name) == 0) retire(one);
  }
}

Version Registry::configured_version(const TemplateConfig& settings,
                                     const std::shared_ptr<const vmm::Backend>& backend) {
  const auto chosen = std::make_shared<TemplateConfig>(settings);
  chosen->backend = backend->name();
  if (!backend->starts_ahead()) chosen->spare = 0;
  return {{chosen, std::string(backend->isolation())}, std::bind_front(&Registry::prepare, this, chosen, backend)};
}

// The settings get what their image says before any sandbox can use them.
io::Task<machine::LoadedSnapshot> Registry::prepare(std::shared_ptr<TemplateConfig> settings,
                                                    std::shared_ptr<const vmm::Backend> backend, bool replaces,
                                                    Version::OnStep on_step) {
  Recipe recipe = configured_recipe(config_, *settings);
  const Millis limit = config_.limits.start_timeout;
  const machine::LoadedSnapshot loaded = co_await builders_.run([&](const std::stop_token& stop) {
    const auto progress = [&](std::string_view step) {
      loop_.post([on_step, stop, step = printable(step)] {
        if (!stop.stop_requested()) on_step(step);
      });
    };
    const images::BuildControl control{stop, progress};
    machine::LoadedSnapshot built = prepare_template(config_, recipe, backend, control);
    if (replaces) {
      try_template(built, recipe.settings, limit, recipe.settings.source.has_files(),
                   cat(folder_, "/", new_sandbox_id()), control);
    }
    return built;
  });
  *settings = recipe.settings;
  co_return loaded;
}

void Registry::add(Version version, std::optional<Owner> owner, bool asleep) {
  const auto added = all_.emplace_back(std::make_shared<Template>(Template{{version}, std::move(owner)}));
  by_name_[{added->owner, added->name()}] = added;
  observer_->on_added(added);
  asleep ? put_to_sleep(added, std::move(version)) : void(added->update = update(added, std::move(version)));
}

void Registry::put_to_sleep(const std::shared_ptr<Template>& one, Version version) {
  one->wake = [this, weak = std::weak_ptr(one), version = std::move(version)] {
    const auto woken = weak.lock();
    woken->update = update(woken, version);
  };
  drop_snapshot(*one);
  observer_->on_asleep(*one);
}

// Its sandboxes need only what they hold themselves, so they do not keep it awake.
io::Task<> Registry::sleep_when_idle(std::shared_ptr<Template> one, Version version) {
  while (elapsed(one->last_used) < config_.limits.sleep_after || observer_->has_waiters(*one)) {
    const Millis left = config_.limits.sleep_after - elapsed(one->last_used);
    co_await io::sleep(loop_, std::clamp(left, kShortestDoze, kLongestDoze));
  }
  log::info("template asleep", {{"template", one->name()}});
  put_to_sleep(one, std::move(version));
}

void Registry::replace(const std::shared_ptr<Template>& old, Version version) {
  old->max = version.settings->max;
  observer_->on_resized(*old, version);
  if (!old->owner && old->building && gives_the_same(old->next.value(), version)) return;
  cancel_update(*old);
  old->failure.reset();
  if (!old->owner && old->loaded && gives_the_same(*old, version)) return;
  if (!old->loaded) static_cast<Definition&>(*old) = version;
  old->update = update(old, std::move(version));
}

void Registry::retire(const std::shared_ptr<Template>& old) {
  old->retired = true;
  changed_.notify_all(kOk);
  cancel_update(*old);
  drop_snapshot(*old);
  observer_->on_retired(*old);
  by_name_.erase({old->owner, old->name()});
  std::erase(all_, std::shared_ptr(old));
}

io::Task<> Registry::update(std::shared_ptr<Template> updated, Version version) {
  const auto inside = co_await tasks_.enter();
  updated->next = version;
  for (Millis delay = kFirstRebuildDelay;; delay = std::min(2 * delay, kLongestRebuildDelay)) {
    updated->building = true;
    updated->failure.reset();
    Result<machine::LoadedSnapshot> built = co_await build(updated, version).result();
    updated->building = false;
    updated->step.clear();
    changed_.notify_all(kOk);
    if (built.ok()) {
      log::info("template ready", {{"template", updated->name()}});
      static_cast<Definition&>(*updated) = version;
      updated->next.reset();
      drop_snapshot(*updated);
      updated->loaded = std::move(built.value());
      updated->forks = std::move(updated->next_forks);
      updated->last_used = Clock::now();
      observer_->on_ready(*updated);
      break;
    }
    const std::string& why = built.error().message;
    log::error("template failed",
               {{"template", updated->name()}, {"error", why}, {"retry_in", format_duration(delay)}});
    updated->failure = {Code::template_failed, cat(updated->loaded ? "the new version of " : "", "template ",
                                                   updated->name(), " could not be built: ", why)};
    observer_->on_failed(*updated);
    co_await io::sleep(loop_, delay);
  }
  if (version.sleeps) co_await sleep_when_idle(updated, version);
}

// It includes the wait for the version's first fork server.
io::Task<machine::LoadedSnapshot> Registry::build(std::shared_ptr<Template> updated, const Version& version) {
  const Version::OnStep show = [updated](const std::string& step) {
    log::info("building template", {{"template", updated->name()}, {"step", step}});
    updated->step = step;
  };
  const machine::LoadedSnapshot built = co_await version.obtain(updated->loaded.has_value(), show);
  updated->step.clear();
  updated->next_forks =
      std::make_shared<ForkServerManager>(loop_, config_, supervisor_, built, version.settings,
                                          updated->owner.has_value(), version.kind == "promoted", folder_);
  const io::Task<> first_server = updated->next_forks->start();
  if (updated->has_callers) updated->note_caller();
  co_await first_server;
  co_return built;
}

void Registry::cancel_update(Template& one) {
  if (one.update) one.update->cancel({Code::cancelled, "the build was interrupted"});
  tasks_.spawn(stop_forks(std::move(one.next_forks)));
  one.wake = nullptr;
  one.next.reset();
  one.building = false;
  one.step.clear();
}

io::Task<> Registry::stop_forks(std::shared_ptr<ForkServerManager> forks) {
  if (forks) co_await forks->stop();
}

// Closing its files frees all their pages, which would hold the loop up.
void Registry::drop_snapshot(Template& one) {
  tasks_.spawn(stop_forks(std::move(one.forks)));
  if (one.loaded && !one.owner) builders_.post([old = std::move(one.loaded)] {});
  one.loaded.reset();
}

io::Task<> Registry::until_loaded(std::shared_ptr<const Template> wanted, Millis limit) const {
  const TimePoint deadline = Clock::now() + limit;
  const std::string late =
      cat("template ", wanted->name(), " was not ready within ", format_duration(limit), "; wait longer");
  while (!wanted->loaded) {
    if (wanted->retired) throw Failure(Code::not_found, cat("template ", wanted->name(), " was deleted"));
    if (wanted->failure) throw Failure(*wanted->failure);
    const io::Task<> change = io::with_timeout(loop_, changed_.wait(), elapsed(Clock::now(), deadline), late);
    by_name_.at({wanted->owner, wanted->name()})->note_caller();
    co_await change;
  }
}

std::shared_ptr<Template> Registry::lookup(const Owner& owner, std::string_view name) const {
  const auto own = by_name_.find({owner, std::string(name)});
  return own != by_name_.end() ? own->second : configured(name);
}

std::shared_ptr<Template> Registry::configured(std::string_view name) const {
  const auto found = by_name_.find({std::nullopt, std::string(name)});
  return found != by_name_.end() ? found->second : nullptr;
}

std::shared_ptr<Template> Registry::find(const Owner& owner, std::string_view name) const {
  if (auto found = lookup(owner, name)) return found;
  std::vector<std::string_view> names;
  for (const auto& one : all_) {
    if (one->visible_to(owner) && one->image.empty()) names.push_back(one->name());
  }
  throw Failure(Code::not_found, cat("there is no template ", quote(name), "; ", suggest(name, names)));
}

std::shared_ptr<Template> Registry::home_of(const Owner& owner, std::string_view name) const {
  const auto own = lookup(owner, name);
  return own ? own : configured(config_.templates.at(0).name);
}

void Registry::stop() {
  for (const auto& one : all_) {
    cancel_update(*one);
    tasks_.spawn(stop_forks(std::move(one->forks)));
  }
  tasks_.cancel({Code::shutting_down, "the daemon is shutting down"});
}

io::Task<> Registry::close() {
  stop();
  return tasks_.close(*tasks_.closed());
}

}  // namespace sandpool::templates
