// The handlers of protocol/ops/interaction.h.
#include "server/checks.h"
#include "server/ops/handlers.h"
#include "server/relay.h"

namespace sandpool::server {
namespace {

using protocol::InSandbox;

void require_size(const protocol::TerminalSize& size) {
  require_within("rows", size.rows, 1, UINT16_MAX);
  require_within("columns", size.columns, 1, UINT16_MAX);
}

io::Task<protocol::ProcessInfo> open_terminal(Request& request, InSandbox<protocol::OpenTerminal> terminal) {
  require_size(terminal);
  request.sandbox()->apply_defaults(terminal);
  validate_env(terminal.env);
  terminal.argv.empty() && !terminal.command ? validate_timeout(terminal.timeout) : accept_command(terminal);
  return call_agent<protocol::ProcessInfo>(request, {"terminal", part_of<protocol::OpenTerminal>(terminal)});
}

io::Task<protocol::Empty> resize_terminal(Request& request, InSandbox<protocol::Resize> arguments) {
  require_size(arguments);
  return call_agent<protocol::Empty>(request, {"resize", part_of<protocol::Resize>(arguments)});
}

io::Task<protocol::Carried> connect_port(Request& request, InSandbox<protocol::ConnectRequest> arguments) {
  require_within("port", arguments.port, 1, UINT16_MAX);
  request.open_input({}, true);
  return call_agent<protocol::Carried>(
      request, {"connect", part_of<protocol::Connect>(arguments), {true, arguments.window}, 0, Relay::Input::stream});
}

}  // namespace

void add_interaction_ops(Router& router) {
  router.add<"terminal">(open_terminal);
  router.add<"resize">(resize_terminal);
  router.add<"connect">(connect_port);
}

}  // namespace sandpool::server
