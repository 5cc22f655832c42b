#include "templates/builds/builds.h"

#include <sys/socket.h>

#include "core/logs/log.h"
#include "core/scope_exit.h"
#include "store/settings.h"
#include "templates/builds/builder.h"

namespace sandpool::templates {
namespace {

constexpr size_t kPieceCost = 64;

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
      workers_(loop, kAtOnce) {}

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
  const auto name = templates_.reserve(order.owner, settings.name);
  // A fresh build replaces entries of the cache that another of its owner's may be using.
  if (building_fresh_.contains(order.owner) || (order.recipe.fresh && limit_.has_work_of(order.owner)))
    throw Failure(Code::overloaded, "a build without the cache runs beside no other of yours; wait for that to end");
  const io::Permit permit = limit_.take(order.owner);
  if (order.recipe.fresh) building_fresh_.insert(order.owner);
  const ScopeExit leave([&] { building_fresh_.erase(order.owner); });
  order.recipe.storage = config_.quota_of(order.owner).storage;

  const Millis limit = order.recipe.limits.timeout;
  const std::string late =
      cat("template ", settings.name, " was not built within ", format_duration(limit),
          "; build again to go on from the steps that are done, or have the operator raise builds.timeout");
  try {
    co_return co_await io::with_timeout(loop_, explain_failure(settings.name, carry_out(order, *backend)), limit, late);
  } catch (const Failure& failure) {
    log::info("a client's build failed", {{"template", settings.name}, {"code", code_name(failure.error().code)}});
    throw;
  }
}

io::Task<protocol::Built> Builds::explain_failure(std::string name, io::Task<protocol::Built> work) {
  Result<protocol::Built> built = co_await work.result();
  if (built.ok()) co_return std::move(built.value());
  throw Failure(built.error().code, cat("template ", name, " could not be built: ", built.error().message));
}

io::Task<protocol::Built> Builds::carry_out(const Order& order, const vmm::Backend& backend) {
  const TemplateConfig& settings = order.recipe.settings;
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
  record.owner = order.owner;
  record.name = record.template_name = settings.name;
  record.backend = backend.name();
  record.isolation = backend.isolation();
  std::tie(record.warm, record.warm_max, record.spare, record.max) =
      std::tie(settings.warm, settings.warm_max, settings.spare, settings.max);
  record.built = true;
  record.context = store::context_of(settings);

  protocol::Built result{{settings.name}, record.isolation};
  co_await workers_.run([&](const std::stop_token& stop) {
    const std::stop_callback end_input(stop, [&] { shutdown(order.input.get(), SHUT_RDWR); });
    const images::BuildControl control{stop, progress};
    Builder builder(config_, order.owner, order.recipe, backend, folder_, control, pass_on);
    entry.manifest = builder.build(order.input, store_.blocking());
    result.cached_steps = builder.cached_steps();
  });
  record.bytes = entry.manifest->added_bytes;
  co_await store_.claim(order.owner, entry.manifest);
  const machine::LoadedSnapshot loaded = co_await loader_.load(entry, false, false);
  co_await workers_.run([&, limit = config_.limits.start_timeout](const std::stop_token& stop) {
    try_template(loaded, settings, limit, !order.recipe.must_prime, cat(folder_, "/", new_sandbox_id()),
                 {stop, progress});
  });
  result.replaced = co_await templates_.install(entry, loaded);
  co_return result;
}

}  // namespace sandpool::templates
