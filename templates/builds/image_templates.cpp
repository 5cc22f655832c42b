#include "templates/builds/image_templates.h"

#include "core/scope_exit.h"

namespace sandpool::templates {

std::string template_name_for(const ImageName& image) {
  constexpr size_t kShown = 40;
  std::string shown = in_lower_case(base_name(image.whole.substr(0, image.whole.find('@'))).substr(0, kShown));
  std::ranges::replace(shown, ':', '-');
  return cat("image.", shown, ".", images::digest(image.whole).substr(0, 16));
}

ImageTemplates::ImageTemplates(io::Loop& loop, const Config& config, const Registry& registry, Builds& builds)
    : loop_(loop), config_(config), registry_(registry), builds_(builds), tasks_(loop) {}

std::shared_ptr<Template> ImageTemplates::lookup(const Owner& owner, const std::string& image) const {
  return registry_.lookup(owner, template_name_for(ImageName(image)));
}

io::Task<std::shared_ptr<Template>> ImageTemplates::obtain(Owner owner, std::string image, std::optional<Millis> wait) {
  const ImageName name(image);
  const Key key{owner, template_name_for(name)};
  if (auto found = registry_.lookup(owner, key.second)) co_return found;

  const bool is_first = !awaited_.contains(key);
  Recipe recipe;
  if (is_first) {
    if (std::ranges::count_if(awaited_, [&](const auto& one) { return one.first.first == owner; }) == kMostAwaited)
      throw Failure(Code::overloaded, cat(kMostAwaited, " of your images wait to be built; ask for fewer at once"));
    protocol::BuildTemplate request{{key.second}};
    request.image = name.whole;
    request.warm = request.spare = 0;
    request.warm_max = std::min(TemplateConfig().warm_max, config_.builds.max);
    recipe = make_recipe(std::move(request), owner, config_);
    recipe.is_on_demand = true;
    awaited_[key] = std::make_shared<Awaited>(Awaited{io::Condition<>(loop_)});
  }
  const std::shared_ptr<Awaited> awaited = awaited_.at(key);
  ++awaited->callers;
  const ScopeExit leave([&] { --awaited->callers; });
  const io::Task<> done = awaited->done.wait();
  if (is_first) tasks_.spawn(build(key, std::move(recipe)));
  const std::string late = cat("the image ", quote(name.whole), " is not ready yet; try again, or wait longer");
  const io::Task<> waited = wait ? io::with_timeout(loop_, done, *wait, late) : done;
  co_await waited;
  co_return registry_.find(owner, key.second);
}

io::Task<> ImageTemplates::build(Key key, Recipe recipe) {
  const std::shared_ptr<Awaited> awaited = awaited_.at(key);
  Status built = kOk;
  try {
    while (awaited->callers > 0 && builds_.why_busy(key.first, false)) co_await builds_.wait_for_an_end();
    Builds::Order order{std::move(recipe), Fd(), [](const auto&... /*nobody is told*/) {}};
    const io::Task<protocol::Built> building =
        awaited->callers > 0 ? builds_.build(std::move(order)) : io::Task<protocol::Built>::ready(protocol::Built());
    co_await building;
  } catch (const Failure& failure) {
    built = failure.error();
  }
  awaited_.erase(key);
  awaited->done.notify_all(built);
}

}  // namespace sandpool::templates
