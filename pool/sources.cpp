#include "pool/sources.h"

#include <algorithm>

#include "core/log.h"

namespace sandpool::pool {
namespace {

constexpr size_t kMostBuilders = 4;
constexpr Millis kLongestRebuildDelay = std::chrono::minutes(10);

io::Future<Template> build_on(io::Workers& workers, std::function<Template()> job) {
  Template built;
  co_await io::on_worker(workers, [&] { built = job(); });
  co_return built;
}

}  // namespace

Sources::Sources(io::Loop& loop, const Config& config, std::function<void(size_t)> on_outcome)
    : loop_(loop),
      config_(config),
      on_outcome_(std::move(on_outcome)),
      builders_(loop, std::min(config.templates.size(), kMostBuilders)) {}

Source Sources::from_config(const TemplateConfig& settings, const std::shared_ptr<const vmm::Backend>& backend) {
  const auto chosen = std::make_shared<TemplateConfig>(settings);
  chosen->backend = backend->name();
  if (!backend->starts_ahead()) chosen->spare = 0;
  const auto obtain = [this, chosen, backend](size_t index) {
    const auto show = lifetime_.guard([this, index](const std::string& step) {
      log::info("building template", {{"template", all_[index].settings->name}, {"step", step}});
      all_[index].step = step;
    });
    const auto progress = [this, show](std::string_view step) {
      loop_.post([show = show, step = std::string(step)]() mutable { show(step); });
    };
    return build_on(builders_, [=, this] {
      return prepare_template(config_, *chosen, backend, {stopping_, progress});
    });
  };
  return {.settings = chosen, .isolation = std::string(backend->isolation()), .obtain = obtain};
}

void Sources::add(size_t index, Source source) {
  all_.resize(std::max(all_.size(), index + 1));
  all_[index] = std::move(source);
  build(index);
}

void Sources::retire(size_t index) {
  Source& source = all_.at(index);
  source.obtain = nullptr;
  source.built.reset();
  source.retry.reset();
  source.building = false;
}

void Sources::stop() {
  stopping_ = true;
  for (Source& source : all_) source.retry.reset();
}

std::optional<size_t> Sources::lookup(const Owner& owner, std::string_view name) const {
  for (size_t index = all_.size(); index-- > 0;) {
    if (all_[index].visible_to(owner) && all_[index].settings->name == name) return index;
  }
  return {};
}

size_t Sources::find(const Owner& owner, std::string_view name) const {
  if (const auto index = lookup(owner, name)) return *index;
  std::vector<std::string_view> names;
  for (const Source& source : all_) {
    if (source.visible_to(owner)) names.push_back(source.settings->name);
  }
  throw Failure(Code::not_found, cat("there is no template ", quote(name), "; ", suggest(name, names)));
}

bool Sources::building() const { return std::ranges::any_of(all_, &Source::building); }

void Sources::build(size_t index) {
  Source& source = all_[index];
  source.building = true;
  source.failure.reset();
  source.obtain(index).then(lifetime_.guard([this, index, settings = source.settings](Result<Template> result) {
    if (all_[index].obtain && all_[index].settings == settings) on_built(index, std::move(result));
  }));
}

void Sources::on_built(size_t index, Result<Template> result) {
  Source& source = all_[index];
  const std::string& name = source.settings->name;
  source.building = false;
  source.step.clear();
  if (stopping_) return;
  if (result.ok()) {
    log::info("template ready", {{"template", name}});
    source.built = std::move(result.value());
  } else {
    log::error(
        "template failed",
        {{"template", name}, {"error", result.error().message}, {"retry_in", format_duration(source.retry_delay)}});
    source.failure = {Code::template_failed, cat("template ", name, " could not be built: ", result.error().message)};
    source.retry = std::make_unique<io::Timer>(loop_);
    source.retry->after(source.retry_delay, [this, index] { build(index); });
    source.retry_delay = std::min(source.retry_delay * 2, kLongestRebuildDelay);
  }
  on_outcome_(index);
}

}  // namespace sandpool::pool
