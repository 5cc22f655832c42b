// The handlers of protocol/ops/templates.h.
#include "server/checks.h"
#include "server/ops/handlers.h"
#include "server/socket_pumps.h"

namespace sandpool::server {
namespace {

io::Task<protocol::Built> build_template(Request& request, protocol::BuildTemplate arguments, const Config& config,
                                         templates::Builds& builds) {
  validate_env(arguments.env);
  if (arguments.dockerfile) validate_env(arguments.dockerfile->args);
  request.open_input(std::move(arguments.data.data), arguments.stream);
  templates::Recipe recipe = templates::make_recipe(std::move(arguments), request.owner(), config);
  const auto tell = [client = request.shared_from_this()](const std::string& event, const std::string& data) {
    if (!client->ended()) client->attempt([&] { client->emit(event, data); });
  };
  InputPump pump(request);
  const io::Task<protocol::Built> built = builds.build({std::move(recipe), pump.take_socket(), tell});
  co_return co_await built;
}

io::Task<protocol::Promoted> promote(Request& request, protocol::Promote arguments,
                                     templates::ClientTemplates& templates) {
  templates::require_template_name(arguments.template_name);
  const store::Record record = co_await templates.promote(request.owner(), arguments);
  co_return protocol::Promoted{{record.name}, record.warm, record.max, record.isolation};
}

io::Task<> delete_template(Request& request, const protocol::OfTemplate& arguments,
                           templates::ClientTemplates& templates) {
  return templates.remove(request.owner(), arguments.template_name);
}

}  // namespace

void add_template_ops(Router& router, const Config& config, templates::ClientTemplates& templates,
                      templates::Builds& builds) {
  router.add<"build_template">(build_template, config, builds);
  router.add<"promote">(promote, templates);
  router.add<"delete_template">(delete_template, templates);
}

}  // namespace sandpool::server
