#include "templates/builds/builds.h"

#include <sys/socket.h>

#include <future>

#include "core/logs/log.h"
#include "core/scope_exit.h"
#include "store/settings.h"
#include "templates/snapshots.h"

namespace sandpool::templates {
namespace {

constexpr size_t kPieceCost = 64;
constexpr Millis kTidyEvery = std::chrono::minutes(5);

}  // namespace

Builds::Builds(io::Loop& loop, const Config& config, const Registry& registry, ClientTemplates& templates,
               store::AsyncStore& store, machine::Loader& loader, std::string folder)
    : loop_(loop),
      config_(config),
      registry_(registry),
      templates_(templates),
      store_(store),
      loader_(loader),
      folder_(std::move(folder)),
      ended_(loop),
      keeper_(store.blocking()),
      ticker_(loop),
      workers_(loop, kAtOnce) {
  keep_tidy();
}

void Builds::keep_tidy() {
  if (limit_.is_idle())  // or else it would wait for a worker
    workers_.post(
        [folder = layers_folder(config_), most = config_.builds.cache] { images::drop_old_layers(folder, most); });
  ticker_.after(kTidyEvery, [this] { keep_tidy(); });
}

// A fresh build replaces entries of the cache that another of its owner's may be using.
std::optional<Error> Builds::why_busy(const Owner& owner, bool fresh) const {
  if (!building_fresh_.contains(owner) && (!fresh || !limit_.has_work_of(owner))) return limit_.why_full(owner);
  return Error{Code::overloaded, "a build without the cache runs beside no other of yours; wait for that to end"};
}

bool Builds::make_room_from_worker(const std::stop_token& stop) {
  const auto made = std::make_shared<std::promise<bool>>();
  loop_.post([this, made] { templates_.drop_images_then([made](bool dropped) { made->set_value(dropped); }); });
  std::future<bool> outcome = made->get_future();
  while (!stop.stop_requested() && outcome.wait_for(Millis(50)) != std::future_status::ready) {
  }
  return !stop.stop_requested() && outcome.get();
}

// A client cannot choose a weaker isolation than the operator has.
std::shared_ptr<const vmm::Backend> Builds::backend_for(const std::string& name) const {
  const vmm::Choices& choices = registry_.backends();
  const auto& templates = config_.templates;
  const size_t usual = std::ranges::find(templates, "default", &TemplateConfig::name) - templates.begin();
  if (name.empty() || name == "auto") return choices.at(usual % templates.size()).backend;
  std::set<std::string_view> names;
  for (const vmm::Choice& choice : choices) {
    if (*names.insert(choice.backend->name()).first == name) return choice.backend;
  }
  throw Failure(Code::unsupported, cat("this daemon runs no template on ", quote(name),
                                       "; leave 'backend' out, or choose ", join(names, " or ")));
}

io::Task<protocol::Built> Builds::build(Order order) {
  TemplateConfig& settings = order.recipe.settings;
  const auto backend = backend_for(settings.backend);
  settings.backend = backend->name();
  if (!backend->starts_ahead()) settings.spare = 0;
  const auto name = templates_.reserve(order.recipe.owner, settings.name);
  if (const auto why = why_busy(order.recipe.owner, order.recipe.fresh)) throw Failure(*why);
  const io::Permit permit = limit_.take(order.recipe.owner);
  if (order.recipe.fresh) building_fresh_.insert(order.recipe.owner);
  const ScopeExit leave([&] {
    building_fresh_.erase(order.recipe.owner);
    ended_.notify_all(kOk);
  });

  const std::string title = order.recipe.is_on_demand ? "the template of an image" : "template " + settings.name;
  const Millis limit = order.recipe.limits.timeout;
  const std::string late =
      cat(title, " was not built within ", format_duration(limit),
          "; build again to go on from the steps that are done, or have the operator raise builds.timeout");
  try {
    co_return co_await io::with_timeout(loop_, explain_failure(title, carry_out(order, *backend)), limit, late);
  } catch (const Failure& failure) {
    log::info("a client's build failed", {{"template", settings.name}, {"code", code_name(failure.error().code)}});
    throw;
  }
}

io::Task<protocol::Built> Builds::explain_failure(std::string title, io::Task<protocol::Built> work) {
  Result<protocol::Built> built = co_await work.result();
  if (built.ok()) co_return std::move(built.value());
  throw Failure(built.error().code, cat(title, " could not be built: ", built.error().message));
}

io::Task<protocol::Built> Builds::carry_out(const Order& order, const vmm::Backend& backend) {
  TemplateConfig settings = order.recipe.settings;
  const auto tell = [&](std::string_view event, std::string_view data) {
    loop_.post([to = order.on_event, event = std::string(event), data = std::string(data)] { to(event, data); });
  };
  size_t output = 0;
  const auto pass_on = [&](std::string_view event, std::string_view data) {
    if (output > kMostOutput) return;
    output += data.size() + kPieceCost;
    output > kMostOutput ? tell("progress", "the rest of the output is not shown") : tell(event, data);
  };
  const auto progress = [&](std::string_view step) { tell("progress", printable(step)); };

  store::Entry entry;
  store::Record& record = entry.record;
  record.kind = store::kTemplate;
  record.owner = order.recipe.owner;
  record.name = record.template_name = settings.name;
  record.backend = backend.name();
  record.isolation = backend.isolation();
  std::tie(record.warm, record.warm_max, record.spare, record.max) =
      std::tie(settings.warm, settings.warm_max, settings.spare, settings.max);
  record.built = true;
  record.sleeps = order.recipe.sleeps;
  if (order.recipe.is_on_demand) record.image = order.recipe.image;
  std::vector<store::Record> others;
  for (const store::Record* other : store_.list(store::kTemplate, &record.owner)) others.push_back(*other);

  protocol::Built result{{settings.name}, record.isolation};
  co_await workers_.run([&](const std::stop_token& stop) {
    const std::stop_callback end_input(stop, [&] { shutdown(order.input.get(), SHUT_RDWR); });
    const images::BuildControl control{stop, progress};
    Builder builder(config_, order.recipe, backend, folder_, control, pass_on);
    builder.build(order.input);
    settings = with_image(settings, builder.image_settings());
    entry.manifest = keeper_.keep(builder, settings, record, others, [&] { return make_room_from_worker(stop); });
    result.cached_steps = builder.site().cached_steps;
  });
  record.context = store::context_of(settings);
  record.context.boot = store::boot_steps_of(settings);
  record.bytes = entry.manifest->added_bytes;
  co_await store_.claim(order.recipe.owner, entry.manifest);
  const machine::LoadedSnapshot loaded = co_await loader_.load(entry, false, false);
  co_await workers_.run([&, limit = config_.limits.start_timeout](const std::stop_token& stop) {
    try_template(loaded, settings, limit, !order.recipe.must_prime, cat(folder_, "/", new_sandbox_id()),
                 {stop, progress});
  });
  result.replaced = co_await templates_.install(entry, loaded);
  co_return result;
}

}  // namespace sandpool::templates
