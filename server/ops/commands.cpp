// The handlers of protocol/ops/commands.h.
#include "core/scope_exit.h"
#include "core/text.h"
#include "server/checks.h"
#include "server/connection.h"
#include "server/ops/handlers.h"
#include "server/relay.h"

namespace sandpool::server {
namespace {

using protocol::InSandbox;

void accept_exec(Request& request, protocol::Exec& exec) {
  validate_command(exec);
  validate_delivery(exec);
  if (exec.max_output > protocol::kLargestMaxOutput) {
    throw Failure(Code::bad_request,
                  cat("field 'max_output' is at most ", protocol::kLargestMaxOutput, "; set `stream` to get more"));
  }
  request.open_input(exec.stdin_data ? std::move(exec.stdin_data->data) : "", exec.stdin_open);
  exec.stdin_open = exec.stdin_open || exec.stdin_data;
}

io::Task<protocol::CommandResult> run_command(Request& request, const sandboxes::Sandbox& sandbox,
                                              protocol::Exec& exec) {
  sandbox.apply_defaults(exec);
  validate_command(exec);  // again, with the variables of its sandbox and template
  const TimePoint began = Clock::now();
  const auto timings = sandbox.timings();
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the sandbox may end meanwhile
  const auto refusals = sandbox.refusals();
  const uint64_t refused_before = refusals ? refusals->count : 0;
  const Relay::Input input = exec.stdin_open ? Relay::Input::stream : Relay::Input::none;
  Relay relay(request, sandbox,
              {"exec", part_of<protocol::NewProcess>(exec), {exec.stream, exec.window}, exec.max_output, input});
  co_await relay.run();
  timings->exec.add(Clock::now() - began);
  protocol::CommandResult result{relay.result_with_output<protocol::ExecResult, protocol::ExitStatus>()};
  if (refusals) result.network_refused = refusals->since(refused_before);
  co_return result;
}

io::Task<protocol::CommandResult> exec(Request& request, InSandbox<protocol::Exec> arguments) {
  accept_exec(request, arguments);
  co_return co_await run_command(request, *request.sandbox(), arguments);
}

io::Task<protocol::RunResult> run(Request& request, protocol::Run arguments, const Config& config,
                                  sandboxes::Sandboxes& sandboxes) {
  validate_terms(arguments, config.network);
  accept_exec(request, arguments);
  const protocol::LeaseTerms& terms = arguments;
  sandboxes::Sandboxes::Caller caller{request.owner(), request.connection().id(), {terms, {arguments.user}}, true};
  caller.terms.detached = false;
  const sandboxes::Sandboxes::Handle sandbox = co_await sandboxes.acquire(std::move(caller));
  const ScopeExit release([&] { sandbox->end("was released at the end of its run"); });
  sandbox->timings()->acquire.add(Clock::now() - request.arrived());
  protocol::CommandResult result = co_await run_command(request, *sandbox, arguments);
  co_return protocol::RunResult{std::move(result), sandbox->info().warm, sandbox->info().isolation};
}

io::Task<protocol::ProcessInfo> spawn(Request& request, InSandbox<protocol::SpawnRequest> arguments) {
  request.sandbox()->apply_defaults(arguments);
  validate_command(arguments);
  const std::optional<bool> lossless = arguments.lossless;
  protocol::Spawn process{{std::move(arguments), true}, lossless};
  return call_agent<protocol::ProcessInfo>(request, {"spawn", part_of(process)});
}

io::Task<protocol::ExecResult> follow_process(Request& request, Relay::Call call) {
  Relay relay(request, *request.sandbox(), std::move(call));
  co_await relay.run();
  co_return relay.result_with_output<protocol::ExecResult, protocol::ExitStatus>();
}

io::Task<protocol::ExecResult> attach(Request& request, InSandbox<protocol::AttachRequest> arguments) {
  return follow_process(
      request, {arguments.hang_up ? "hold" : "attach", part_of<protocol::Attach>(arguments), {true, arguments.window}});
}

io::Task<protocol::ExecResult> wait_for_process(Request& request, InSandbox<protocol::Wait> arguments) {
  return follow_process(request, {"wait", part_of<protocol::Wait>(arguments), {}, protocol::kDefaultMaxOutput});
}

io::Task<protocol::Transferred> input(Request& request, InSandbox<protocol::InputRequest> arguments) {
  request.open_input(std::move(arguments.data.data), false);
  return call_agent<protocol::Transferred>(
      request, {.op = "input", .arguments = part_of<protocol::Input>(arguments), .input = Relay::Input::whole});
}

}  // namespace

void add_command_ops(Router& router, const Config& config, sandboxes::Sandboxes& sandboxes) {
  router.add<"exec">(exec);
  router.add<"run">(run, config, sandboxes);
  router.add<"spawn">(spawn);
  router.add<"attach">(attach);
  router.add<"wait">(wait_for_process);
  router.add<"input">(input);
}

}  // namespace sandpool::server
