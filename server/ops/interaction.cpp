// The handlers of protocol/ops/interaction.h.
#include "core/text.h"
#include "server/checks.h"
#include "server/ops/handlers.h"
#include "server/relay.h"

namespace sandpool::server {
namespace {

using protocol::InSandbox;

/// With the largest results, two collected streams still fit in one frame.
constexpr size_t kMostCodeOutput = 5 * kMiB;

void require_size(const protocol::TerminalSize& size) {
  require_within("rows", size.rows, 1, UINT16_MAX);
  require_within("columns", size.columns, 1, UINT16_MAX);
}

/// Adds the sandbox's defaults, and checks it as if it had a program.
protocol::Command completed(const sandboxes::Sandbox& sandbox, protocol::Command command) {
  sandbox.apply_defaults(command);
  const bool bare = command.argv.empty();
  if (bare) command.argv.emplace_back();
  validate_command(command);
  if (bare) command.argv.clear();
  return command;
}

io::Task<protocol::ProcessInfo> open_terminal(Request& request, InSandbox<protocol::OpenTerminal> terminal) {
  const sandboxes::Sandbox& sandbox = *request.sandbox();
  require_size(terminal);
  static_cast<protocol::Command&>(terminal) = completed(sandbox, terminal);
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

io::Task<protocol::CodeResult> run_code(Request& request, InSandbox<protocol::RunCodeRequest> run) {
  const sandboxes::Sandbox& sandbox = *request.sandbox();
  if (run.code.size() > protocol::kLargestCode) {
    throw Failure(Code::too_large, cat("field 'code' has ", run.code.size(), " bytes and the limit is ",
                                       format_size(protocol::kLargestCode), "; put data in a file"));
  }
  validate_delivery(run);
  require_within("max_output", run.max_output, 0, kMostCodeOutput);
  protocol::Command context = completed(sandbox, {run, {}, std::move(run.env), run.timeout});
  run.env = std::move(context.env);
  static_cast<protocol::Actor&>(run) = context;
  Relay relay(request, sandbox,
              {"run_code", part_of<protocol::RunCode>(run), {run.stream, run.window}, run.max_output});
  co_await relay.run();
  co_return relay.result_with_output<protocol::CodeResult, protocol::CodeOutcome>();
}

}  // namespace

void add_interaction_ops(Router& router) {
  router.add<"terminal">(open_terminal);
  router.add<"resize">(resize_terminal);
  router.add<"connect">(connect_port);
  router.add<"run_code">(run_code);
}

}  // namespace sandpool::server
