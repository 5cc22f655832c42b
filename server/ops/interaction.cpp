// Terminals, ports, watches and the interpreter: their checks, and what is asked of the agent.
#include "protocol/interaction.h"
#include "core/text.h"
#include "server/ops/commands.h"

namespace sandpool::server {
namespace {

/// With the largest results, two collected streams still fit in one frame.
constexpr size_t kMostCodeOutput = 5 * kMiB;

void require_within(std::string_view field, uint64_t value, uint64_t least, uint64_t most) {
  if (value < least || value > most)
    throw Failure(Code::bad_request,
                  cat("field '", field, "' is ", value, "; give a number from ", least, " to ", most));
}

void require_size(const protocol::TerminalSize& size) {
  require_within("rows", size.rows, 1, UINT16_MAX);
  require_within("columns", size.columns, 1, UINT16_MAX);
}

/// Adds the lease's defaults, and checks it as if it had a program.
protocol::Command completed(const sandboxes::Lease& lease, protocol::Command command) {
  lease.apply_defaults(command);
  const bool bare = command.argv.empty();
  if (bare) command.argv.emplace_back();
  validate(command);
  if (bare) command.argv.clear();
  return command;
}

protocol::Map with_code_output(protocol::Value result, Relay::Collected output) {
  protocol::CodeResult whole{protocol::from_result<protocol::CodeOutcome>(std::move(result)),
                             {std::move(output.out)},
                             {std::move(output.err)}};
  whole.truncated = whole.truncated || output.truncated;
  return protocol::to_map(std::move(whole));
}

}  // namespace

void open_terminal(Request& request, Services& services) {
  Parsed<protocol::OpenTerminal> parsed(request, services);
  protocol::OpenTerminal& terminal = parsed.arguments;
  require_size(terminal);
  static_cast<protocol::Command&>(terminal) = completed(parsed.lease, terminal);
  relay(request, parsed.lease, {"terminal", part_of(terminal), rebuilt<protocol::ProcessInfo>});
}

void resize_terminal(Request& request, Services& services) {
  Parsed<protocol::Resize> parsed(request, services);
  require_size(parsed.arguments);
  relay(request, parsed.lease, {"resize", part_of<protocol::Resize>(parsed.arguments), rebuilt<protocol::Empty>});
}

void connect_port(Request& request, Services& services) {
  Parsed<protocol::ConnectRequest> parsed(request, services);
  require_within("port", parsed.arguments.port, 1, UINT16_MAX);
  request.open_input({}, true);
  relay(request, parsed.lease,
        {"connect",
         part_of<protocol::Connect>(parsed.arguments),
         rebuilt<protocol::Carried>,
         {true, parsed.arguments.window},
         0,
         Relay::Plan::Input::stream});
}

void start_watch(Request& request, Services& services) {
  forward<protocol::StartWatch, protocol::WatchId>(request, services);
}
void ask_changes(Request& request, Services& services) {
  forward<protocol::AskChanges, protocol::Changes>(request, services);
}
void end_watch(Request& request, Services& services) { forward<protocol::WatchId, protocol::Empty>(request, services); }

void run_code(Request& request, Services& services) {
  Parsed<protocol::RunCodeRequest> parsed(request, services);
  protocol::RunCodeRequest& run = parsed.arguments;
  if (run.code.size() > protocol::kLargestCode) {
    throw Failure(Code::too_large, cat("field 'code' has ", run.code.size(), " bytes and the limit is ",
                                       format_size(protocol::kLargestCode), "; put data in a file"));
  }
  validate(static_cast<const protocol::Delivery&>(run));
  require_within("max_output", run.max_output, 0, kMostCodeOutput);
  protocol::Command context = completed(parsed.lease, {run, {}, std::move(run.env), run.timeout});
  run.env = std::move(context.env);
  static_cast<protocol::Actor&>(run) = context;
  relay(request, parsed.lease,
        {"run_code", part_of<protocol::RunCode>(run), with_code_output, {run.stream, run.window}, run.max_output});
}

}  // namespace sandpool::server
