// The handlers of protocol/ops/commands.h.
#include "core/scope_exit.h"
#include "core/text.h"
#include "server/checks.h"
#include "server/connection.h"
#include "server/interpreters.h"
#include "server/ops/handlers.h"
#include "server/relay.h"

namespace sandpool::server {
namespace {

using protocol::InSandbox;

constexpr const char* kRunEnded = "was released at the end of its run";

void accept_exec(Request& request, protocol::Exec& exec) {
  accept_command(exec);
  validate_delivery(exec);
  if (exec.max_output > protocol::kLargestMaxOutput) {
    throw Failure(Code::bad_request,
                  cat("field 'max_output' is at most ", protocol::kLargestMaxOutput, "; set `stream` to get more"));
  }
  request.open_input(exec.stdin_data ? std::move(exec.stdin_data->data) : "", exec.stdin_open);
  exec.stdin_open = exec.stdin_open || exec.stdin_data;
}

io::Task<protocol::ExecResult> run_command(Request& request, const sandboxes::Sandbox& sandbox, protocol::Exec& exec,
                                           std::optional<std::string> session = {}) {
  const Relay::Input input = exec.stdin_open ? Relay::Input::stream : Relay::Input::none;
  Relay::Call call{session ? "exec_in_session" : "exec", {}, {exec.stream, exec.window}, exec.max_output, input};
  if (session) {
    if (!protocol::is_shell_argv(exec.argv))
      throw Failure(Code::bad_request, "a session runs only a shell's commands; give 'command' in place of 'argv'");
    protocol::guest::ForInterpreter in_session =
        for_interpreter(sandbox, {exec, std::move(exec.argv.back()), exec.env, exec.timeout}, {session, "bash"});
    in_session.stdin_open = exec.stdin_open;
    call.arguments = part_of(in_session);
  } else {
    sandbox.apply_defaults(exec);
    accept_command(exec);  // again, with the variables of its sandbox and template
    call.arguments = part_of<protocol::NewProcess>(exec);
  }
  const TimePoint began = Clock::now();
  const auto timings = sandbox.timings();
  Relay relay(request, sandbox, std::move(call));
  co_await relay.run();
  timings->exec.add(Clock::now() - began);
  co_return relay.result_with_output<protocol::ExecResult, protocol::ExitStatus>();
}

io::Task<protocol::ExecResult> exec(Request& request, InSandbox<protocol::ExecRequest> arguments) {
  accept_exec(request, arguments);
  co_return co_await run_command(request, *request.sandbox(), arguments, arguments.session);
}

io::Task<protocol::RunResult> run(Request& request, protocol::Run arguments, const Config& config,
                                  sandboxes::Sandboxes& sandboxes) {
  accept_terms(arguments, config.network);
  accept_exec(request, arguments);
  const protocol::LeaseTerms& terms = arguments;
  sandboxes::Sandboxes::Caller caller{request.owner(), request.connection().id(), {terms, {arguments.user}}, true};
  caller.terms.detached = false;
  const sandboxes::Sandboxes::Handle sandbox = co_await sandboxes.acquire(std::move(caller));
  const ScopeExit release([&] { sandbox->end(kRunEnded); });
  sandbox->timings()->acquire.add(Clock::now() - request.arrived());
  protocol::ExecResult result = co_await run_command(request, *sandbox, arguments);
  if (!sandbox->info().volumes.empty()) co_await sandbox->release(kRunEnded);
  co_return protocol::RunResult{std::move(result), sandbox->info().warm, sandbox->info().isolation};
}

io::Task<protocol::ProcessInfo> spawn(Request& request, InSandbox<protocol::SpawnRequest> arguments) {
  request.sandbox()->apply_defaults(arguments);
  accept_command(arguments);
  const std::optional<bool> lossless = arguments.lossless;
  protocol::Spawn process{{std::move(arguments), true}, lossless};
  return call_agent<protocol::ProcessInfo>(request, {"spawn", part_of(process)});
}

/// The agent cannot tell a process's own variables from those that all of the sandbox's commands have.
io::Task<protocol::ProcessList> processes(Request& request, InSandbox<protocol::Empty> /*arguments*/) {
  protocol::Command usual;
  request.sandbox()->apply_defaults(usual);
  const io::Task<protocol::ProcessList> asked = call_agent<protocol::ProcessList>(request, {"processes"});
  protocol::ProcessList list = co_await asked;
  for (protocol::ListedProcess& process : list.processes) {
    std::erase_if(process.env, [&](const auto& variable) {
      const auto found = usual.env.find(variable.first);
      return found != usual.env.end() && found->second == variable.second;
    });
  }
  co_return list;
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

io::Task<protocol::Logs> logs(Request& request, InSandbox<protocol::LogsRequest> arguments) {
  validate_delivery(arguments);
  Relay relay(request, *request.sandbox(),
              {"logs", part_of<protocol::OfProcess>(arguments), arguments, protocol::kDefaultMaxOutput});
  co_await relay.run();
  co_return relay.result_with_output<protocol::Logs, protocol::Retained>();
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
  router.add<"processes">(processes);
  router.add<"attach">(attach);
  router.add<"wait">(wait_for_process);
  router.add<"logs">(logs);
  router.add<"input">(input);
}

}  // namespace sandpool::server
