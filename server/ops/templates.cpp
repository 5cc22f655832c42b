// `build_template`.
#include "server/connection.h"
#include "server/ops/commands.h"
#include "server/router.h"
#include "server/transfer.h"

namespace sandpool::server {
namespace {

class Build final : public Cancellable {
 public:
  using Cancellable::Cancellable;

  void begin(templates::Recipe recipe) {
    const auto tell = lifetime_.guard([this](const std::string& event, const std::string& data) {
      if (!request_.ended()) request_.attempt([&] { request_.emit(event, data); });
    });
    templates::Builds& builds = request_.connection().services().builds;
    builds.build({request_.owner(), std::move(recipe), std::make_shared<Fd>(connect()), cancelled_, tell})
        .then(lifetime_.guard([this](Result<protocol::Built> built) {
          request_.attempt([&] { request_.reply(protocol::to_map(built.value())); });
        }));
    proceed();
  }
};

}  // namespace

void build_template(Request& request, Services& services) {
  auto arguments = request.parse<protocol::BuildTemplate>();
  validate_env(arguments.env);
  request.open_input(std::move(arguments.data.data), arguments.stream);
  templates::Recipe recipe =
      templates::make_recipe(std::move(arguments), services.config.builds, services.config.network);
  request.start<Build>().begin(std::move(recipe));
}

}  // namespace sandpool::server
