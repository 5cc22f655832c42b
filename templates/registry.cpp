#include "templates/registry.h"

#include <algorithm>

#include "core/logs/log.h"

namespace sandpool::templates {
namespace {

constexpr size_t kMostBuilders = 4;
constexpr Millis kFirstRebuildDelay = std::chrono::seconds(5);
constexpr Millis kLongestRebuildDelay = std::chrono::minutes(10);

io::Future<LoadedSnapshot> build_on(io::Workers& workers, std::function<LoadedSnapshot()> job) {
  LoadedSnapshot built;
  co_await io::on_worker(workers, [&] { built = job(); });
  co_return built;
}

bool gives_the_same(const Definition& one, const Definition& other) {
  const auto without_counts = [](TemplateConfig settings) {
    settings.warm = settings.warm_max = settings.spare = settings.max = 0;
    settings.max_was_given = false;
    return settings;
  };
  return without_counts(*one.settings) == without_counts(*other.settings);
}

}  // namespace

Registry::Registry(io::Loop& loop, const Config& config, std::string folder, std::function<void(size_t)> on_outcome)
    : loop_(loop),
      config_(config),
      folder_(std::move(folder)),
      on_outcome_(std::move(on_outcome)),
      builders_(loop, kMostBuilders) {}

Version Registry::from_config(const TemplateConfig& settings, const std::shared_ptr<const vmm::Backend>& backend) {
  const auto chosen = std::make_shared<TemplateConfig>(settings);
  chosen->backend = backend->name();
  if (!backend->starts_ahead()) chosen->spare = 0;
  const auto obtain = [this, chosen, backend](size_t index, const Version::Cancelled& cancelled) {
    const auto show = lifetime_.guard([this, index, cancelled](const std::string& step) {
      if (*cancelled) return;
      log::info("building template", {{"template", all_[index].settings->name}, {"step", step}});
      all_[index].step = step;
    });
    const auto progress = [this, show](std::string_view step) {
      loop_.post([show = show, step = std::string(step)]() mutable { show(step); });
    };
    return build_on(builders_,
                    [=, this, replaces = all_[index].built.has_value(), limit = config_.limits.start_timeout] {
                      const images::BuildControl control{*cancelled, progress};
                      LoadedSnapshot built = prepare_template(config_, *chosen, backend, control);
                      if (replaces)
                        try_template(built, *chosen, limit, false, cat(folder_, "/", new_sandbox_id()), control);
                      return built;
                    });
  };
  return {{chosen, std::string(backend->isolation())}, obtain};
}

void Registry::add(size_t index, Version version, std::optional<Owner> owner) {
  all_.resize(std::max(all_.size(), index + 1));
  all_[index] = {.owner = std::move(owner)};
  replace(index, std::move(version));
}

void Registry::replace(size_t index, Version version) {
  Template& source = all_.at(index);
  if (!source.owner && source.building && gives_the_same(source.next.value(), version)) return;
  stop_building(source);
  source.failure.reset();
  source.next.reset();
  if (!source.owner && source.built && gives_the_same(source, version)) return;
  if (!source.built) static_cast<Definition&>(source) = version;
  source.next = std::move(version);
  source.retry_delay = kFirstRebuildDelay;
  build(index);
}

void Registry::retire(size_t index) {
  Template& source = all_.at(index);
  source.retired = true;
  source.next.reset();
  stop_building(source);
  drop_snapshot(source);
}

void Registry::stop() {
  stopping_ = true;
  for (Template& source : all_) {
    source.retry.reset();
    if (source.building) *source.building = true;
    if (source.next_forks) stop_building(source);
    stop_forks(source.forks);
  }
}

void Registry::stop_forks(std::unique_ptr<ForkServerManager>& forks) {
  if (forks) builders_.run(std::exchange(forks, nullptr)->stop(), [](const Status& /*none*/) {});
}

void Registry::stop_building(Template& source) {
  if (source.building) *source.building = true;
  stop_forks(source.next_forks);
  source.building.reset();
  source.retry.reset();
  source.step.clear();
}

// Closing its files frees all their pages, which would hold the loop up.
void Registry::drop_snapshot(Template& source) {
  stop_forks(source.forks);
  if (source.built && !source.owner) builders_.run([old = std::move(source.built)] {}, [](const Status& /*none*/) {});
  source.built.reset();
}

std::optional<size_t> Registry::lookup(const Owner& owner, std::string_view name) const {
  std::optional<size_t> found;
  for (size_t index = 0; index < all_.size(); ++index) {
    const Template& source = all_[index];
    if (source.visible_to(owner) && source.settings->name == name && (!found || source.owner)) found = index;
  }
  return found;
}

std::optional<size_t> Registry::configured(std::string_view name) const {
  for (size_t index = 0; index < all_.size(); ++index) {
    if (!all_[index].retired && !all_[index].owner && all_[index].settings->name == name) return index;
  }
  return {};
}

size_t Registry::first_configured() const { return configured(config_.templates.at(0).name).value(); }

size_t Registry::find(const Owner& owner, std::string_view name) const {
  if (const auto index = lookup(owner, name)) return *index;
  std::vector<std::string_view> names;
  for (const Template& source : all_) {
    if (source.visible_to(owner)) names.push_back(source.settings->name);
  }
  throw Failure(Code::not_found, cat("there is no template ", quote(name), "; ", suggest(name, names)));
}

bool Registry::building() const {
  return std::ranges::any_of(all_, [](const Template& source) { return source.building != nullptr; });
}

void Registry::note_miss(size_t index) {
  all_.at(index).last_miss = Clock::now();
  hurry(all_[index]);
}

// A reserve can wait for the fork server, but a caller should not.
void Registry::hurry(Template& source) {
  if (!source.built && source.next_forks) source.next_forks->stop_waiting();
}

void Registry::build(size_t index) {
  Template& source = all_[index];
  source.building = std::make_shared<std::atomic<bool>>(stopping_);
  source.failure.reset();
  const auto done = lifetime_.guard([this, index, build = source.building](Result<LoadedSnapshot> result) {
    Template& waiting = all_[index];
    if (waiting.building != build) return;
    if (!result.ok() || stopping_) return on_built(index, std::move(result));
    waiting.step.clear();
    waiting.next_forks = std::make_unique<ForkServerManager>(loop_, config_, result.value(),
                                                             waiting.next.value().settings, waiting.owner.has_value(),
                                                             waiting.next.value().kind == "promoted", folder_);
    waiting.next_forks->start([this, index, result] { on_built(index, result); });
    if (waiting.last_miss != TimePoint()) hurry(waiting);
  });
  source.next.value().obtain(index, source.building).then(done);
}

void Registry::on_built(size_t index, Result<LoadedSnapshot> result) {
  Template& source = all_[index];
  const std::string name = source.settings->name;
  source.building.reset();
  source.step.clear();
  if (stopping_) return;
  if (result.ok()) {
    log::info("template ready", {{"template", name}});
    static_cast<Definition&>(source) = std::exchange(source.next, std::nullopt).value();
    drop_snapshot(source);
    source.built = std::move(result.value());
    source.forks = std::move(source.next_forks);
  } else {
    log::error(
        "template failed",
        {{"template", name}, {"error", result.error().message}, {"retry_in", format_duration(source.retry_delay)}});
    source.failure = {Code::template_failed, cat(source.built ? "the new version of " : "", "template ", name,
                                                 " could not be built: ", result.error().message)};
    source.retry = std::make_unique<io::Timer>(loop_);
    source.retry->after(source.retry_delay, [this, index] { build(index); });
    source.retry_delay = std::min(source.retry_delay * 2, kLongestRebuildDelay);
  }
  on_outcome_(index);
}

}  // namespace sandpool::templates
