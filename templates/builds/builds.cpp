#include "templates/builds/builds.h"

#include <sys/socket.h>

#include "core/logs/log.h"
#include "templates/builds/builder.h"

namespace sandpool::templates {
namespace {

constexpr size_t kPieceCost = 64;

}  // namespace

// A client cannot choose a weaker isolation than the operator has.
std::shared_ptr<const vmm::Backend> Builds::backend_for(const std::string& name) const {
  const vmm::Choices& choices = means_.pool.backends();
  const auto& templates = means_.config.templates;
  const size_t usual = std::ranges::find(templates, "default", &TemplateConfig::name) - templates.begin();
  if (name.empty() || name == "auto") return choices.at(usual % templates.size()).backend;
  std::set<std::string_view> names;
  for (const vmm::Choice& choice : choices) {
    if (*names.insert(choice.backend->name()).first == name) return choice.backend;
  }
  throw Failure(Code::unsupported, cat("this daemon runs no template on ", quote(name),
                                       "; leave 'backend' out, or choose ", join(names, " or ")));
}

// A fresh build replaces entries of the cache that another of its owner's may be using.
std::shared_ptr<void> Builds::take_place(const Owner& owner, bool fresh) {
  const size_t own = under_way_.count(owner);
  if (own > 0 && (fresh || under_way_.find(owner)->second))
    throw Failure(Code::overloaded, "a build without the cache runs beside no other of yours; wait for that to end");
  if (under_way_.size() == kAtOnce || own == kAtOnce / 2)
    throw Failure(Code::overloaded,
                  cat(own == kAtOnce / 2 ? own : kAtOnce, " builds are under way; wait for one to end"));
  return {nullptr, [this, place = under_way_.emplace(owner, fresh)](void* /*none*/) { under_way_.erase(place); }};
}

io::Future<protocol::Built> Builds::build(Order order) {
  const auto busy = means_.shelf.keep_open();
  TemplateConfig& settings = order.recipe.settings;
  const auto backend = backend_for(settings.backend);
  settings.backend = backend->name();
  if (!backend->starts_ahead()) settings.spare = 0;
  const auto name = promotions_.reserve(order.owner, settings.name);
  const auto place = take_place(order.owner, order.recipe.fresh);
  order.recipe.storage = means_.config.quota_of(order.owner).storage;

  bool late = false;
  io::Timer deadline(means_.loop);
  deadline.after(order.recipe.limits.timeout, [&] {
    *order.cancelled = late = true;
    shutdown(order.input->get(), SHUT_RDWR);
  });
  try {
    co_return co_await carry_out(order, backend);
  } catch (const Failure& failure) {
    const std::string title = "template " + settings.name;
    log::info("a client's build failed", {{"template", settings.name}, {"code", code_name(failure.error().code)}});
    if (late) {
      throw Failure(
          Code::timeout,
          cat(title, " was not built within ", format_duration(order.recipe.limits.timeout),
              "; build again to go on from the steps that are done, or have the operator raise builds.timeout"));
    }
    if (*order.cancelled) throw Failure(Code::cancelled, "the build was cancelled");
    throw Failure(failure.error().code, cat(title, " could not be built: ", failure.what()));
  }
}

io::Future<protocol::Built> Builds::carry_out(Order order, std::shared_ptr<const vmm::Backend> backend) {
  const TemplateConfig& settings = order.recipe.settings;
  const auto tell = [&](std::string_view event, std::string_view data) {
    means_.loop.post([to = order.on_event, event = std::string(event), data = std::string(data)] { to(event, data); });
  };
  size_t output = 0;
  const auto pass_on = [&](std::string_view event, std::string_view data) {
    if (output > kMostOutput) return;
    output += data.size() + kPieceCost;
    output > kMostOutput ? tell("progress", "the rest of the output is not shown") : tell(event, data);
  };
  const images::BuildControl control{*order.cancelled,
                                     [&](std::string_view step) { tell("progress", printable(step)); }};

  store::Entry entry;
  store::Record& record = entry.record;
  record.kind = store::kTemplate;
  record.owner = order.owner;
  record.name = record.template_name = settings.name;
  record.backend = backend->name();
  record.isolation = backend->isolation();
  std::tie(record.warm, record.warm_max, record.spare, record.max) =
      std::tie(settings.warm, settings.warm_max, settings.spare, settings.max);
  record.built = true;
  record.context = machine::context_of(settings);

  protocol::Built result{{settings.name}, record.isolation};
  co_await io::on_worker(workers_, [&] {
    Builder builder(means_.config, order.owner, order.recipe, *backend, folder_, control, pass_on);
    entry.manifest = builder.build(*order.input, means_.shelf.store());
    result.cached_steps = builder.cached_steps();
  });
  record.bytes = entry.manifest->added_bytes;
  co_await means_.shelf.claim(order.owner, entry.manifest);
  const LoadedSnapshot loaded = co_await means_.loader.load(entry, false, false);
  const Millis patience = means_.config.limits.start_timeout;
  co_await io::on_worker(workers_, [&] {
    try_template(loaded, settings, patience, !order.recipe.must_prime, cat(folder_, "/", new_sandbox_id()), control);
  });
  if (*order.cancelled) throw Failure(Code::cancelled, "the build was interrupted");
  result.replaced = co_await promotions_.install(entry, loaded);
  co_return result;
}

}  // namespace sandpool::templates
