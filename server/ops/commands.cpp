// Ops that a sandbox's agent carries out. Each result is rebuilt from its type, so a guest cannot add to it.
#include "server/ops/commands.h"

#include "core/text.h"
#include "server/router.h"

namespace sandpool::server {
namespace {

using protocol::InSandbox;
using protocol::Map;
using protocol::Value;
using Input = Relay::Plan::Input;

// The guest kernel's own limits. Checking them here gives an error that names the remedy.
constexpr size_t kLongestArgument = 128 * kKiB - 1;
constexpr size_t kLargestCommand = 1 * kMiB;
constexpr size_t kPointerSize = 8;

size_t checked_size(size_t bytes, std::string_view what) {
  if (bytes <= kLongestArgument) return bytes + 1 + kPointerSize;
  throw Failure(Code::too_large, cat(what, " has ", bytes, " bytes and Linux allows ", kLongestArgument,
                                     "; pass it as `stdin` or in a file"));
}

size_t env_size(const protocol::StringMap& env) {
  size_t total = 0;
  for (const auto& [name, value] : env) {
    if (name.empty() || name.find('=') != std::string::npos) {
      throw Failure(Code::bad_request,
                    cat("env has the name ", quote(name), "; a name cannot be empty or contain '='"));
    }
    total += checked_size(name.size() + 1 + value.size(), "a variable");
  }
  return total;
}

void require_small(size_t total) {
  if (total <= kLargestCommand) return;
  throw Failure(Code::too_large, cat("argv and env take ", total, " bytes and the limit is ",
                                     format_size(kLargestCommand), "; pass large data as `stdin` or in a file"));
}

Map with_output(Value result, Relay::Collected output) {
  protocol::ExecResult whole{
      protocol::from_result<protocol::ExitStatus>(std::move(result)), {std::move(output.out)}, {std::move(output.err)}};
  whole.truncated = whole.truncated || output.truncated;
  return protocol::to_map(std::move(whole));
}

}  // namespace

void validate(const protocol::Command& command) {
  if (command.argv.empty())
    throw Failure(Code::bad_request, "field 'argv' is empty; give the program, then its arguments");
  if (command.timeout == Millis(0))
    throw Failure(Code::bad_request, "field 'timeout_ms' is 0; leave it out for no limit");
  size_t total = env_size(command.env);
  for (const std::string& argument : command.argv) total += checked_size(argument.size(), "an argument");
  require_small(total);
}

void validate(const protocol::Delivery& delivery) {
  if (delivery.window && !delivery.stream)
    throw Failure(Code::bad_request, "field 'window' needs `stream`; set it too");
}

void validate_env(const protocol::StringMap& env) { require_small(env_size(env)); }

void accept_exec(Request& request, protocol::Exec& exec) {
  validate(static_cast<const protocol::Command&>(exec));
  validate(static_cast<const protocol::Delivery&>(exec));
  if (exec.max_output > protocol::kLargestMaxOutput) {
    throw Failure(Code::bad_request,
                  cat("field 'max_output' is at most ", protocol::kLargestMaxOutput, "; set `stream` to get more"));
  }
  request.open_input(exec.stdin_data ? std::move(exec.stdin_data->data) : "", exec.stdin_open);
  exec.stdin_open = exec.stdin_open || exec.stdin_data;
}

Relay::Plan exec_plan(const sandboxes::Lease& lease, protocol::Exec exec) {
  lease.apply_defaults(exec);
  validate(static_cast<const protocol::Command&>(exec));  // again, with the env of its lease and template
  const Input input = exec.stdin_open ? Input::stream : Input::none;
  const auto finish = [times = &lease.timings->exec, began = Clock::now(), refused = lease.refused,
                       earlier = lease.refused ? lease.refused->count : 0](Value status, Relay::Collected output) {
    times->add(Clock::now() - began);
    Map result = with_output(std::move(status), std::move(output));
    if (refused) result.emplace_back("network_refused", protocol::to_value(refused->since(earlier)));
    return result;
  };
  return {"exec", part_of<protocol::Launch>(exec), finish, {exec.stream, exec.window}, exec.max_output, input};
}

void exec(Request& request, Services& services) {
  auto arguments = request.parse<InSandbox<protocol::Exec>>();
  accept_exec(request, arguments);
  const sandboxes::Lease& lease = services.leases.find(request.owner(), arguments.sandbox);
  relay(request, lease, exec_plan(lease, std::move(arguments)));
}

void spawn(Request& request, Services& services) {
  Parsed<protocol::SpawnRequest> parsed(request, services);
  parsed.lease.apply_defaults(parsed.arguments);
  validate(parsed.arguments);
  const std::optional<bool> lossless = parsed.arguments.lossless;
  protocol::Spawn order{{std::move(parsed.arguments), true}, lossless};
  relay(request, parsed.lease, {"spawn", part_of(order), rebuilt<protocol::ProcessInfo>});
}

void attach(Request& request, Services& services) {
  Parsed<protocol::AttachRequest> parsed(request, services);
  relay(request, parsed.lease,
        {parsed.arguments.hang_up ? "hold" : "attach",
         part_of<protocol::Attach>(parsed.arguments),
         with_output,
         {true, parsed.arguments.window}});
}

void wait_for_process(Request& request, Services& services) {
  Parsed<protocol::Wait> parsed(request, services);
  relay(request, parsed.lease,
        {"wait", part_of<protocol::Wait>(parsed.arguments), with_output, {}, protocol::kDefaultMaxOutput});
}

void input(Request& request, Services& services) {
  Parsed<protocol::InputRequest> parsed(request, services);
  request.open_input(std::move(parsed.arguments.data.data), false);
  relay(request, parsed.lease,
        {"input", part_of<protocol::Input>(parsed.arguments), rebuilt<protocol::Transferred>, {}, 0, Input::whole});
}

void write_file(Request& request, Services& services) {
  Parsed<protocol::WriteRequest> parsed(request, services);
  auto& write = parsed.arguments;
  if (!write.data && !write.stream)
    throw Failure(Code::bad_request, "field 'data' is required, unless `stream` is set");
  // It would succeed as far as the guest's cache, and then hold the guest up.
  if (services.pool.leased(parsed.lease.slot).origin->backend->has_own_kernel())
    services.pool.disk().require_room("the file was not written");
  request.open_input(write.data ? std::move(write.data->data) : "", write.stream);
  relay(request, parsed.lease,
        {"write_file", part_of<protocol::Create>(write), rebuilt<protocol::Transferred>, {}, 0, Input::whole});
}

Relay::Plan download_plan(std::string op, Map arguments, const protocol::Delivery& delivery) {
  validate(delivery);
  const auto finish = [stream = delivery.stream](Value result, Relay::Collected output) {
    Map fields = rebuilt<protocol::Transferred>(std::move(result), output);
    if (output.truncated) throw Failure(Code::internal, "it sent more of a file than was asked for");
    if (!stream) fields.emplace_back("data", protocol::Bytes{std::move(output.out)});
    return fields;
  };
  return {std::move(op), std::move(arguments), finish, delivery, protocol::kLargestInlineFile};
}

void read_file(Request& request, Services& services) {
  Parsed<protocol::ReadRequest> parsed(request, services);
  const protocol::Delivery delivery = parsed.arguments;
  protocol::guest::Read read{std::move(parsed.arguments)};
  if (!delivery.stream) read.limit = protocol::kLargestInlineFile;
  relay(request, parsed.lease, download_plan("read_file", protocol::to_map(std::move(read)), delivery));
}

void processes(Request& request, Services& services) {
  forward<protocol::Empty, protocol::ProcessList>(request, services);
}
void signal_process(Request& request, Services& services) {
  forward<protocol::Signal, protocol::Empty>(request, services);
}
void stat_path(Request& request, Services& services) { forward<protocol::Stat, protocol::FileInfo>(request, services); }
void list_dir(Request& request, Services& services) {
  forward<protocol::ListDir, protocol::Listing>(request, services);
}
void make_dir(Request& request, Services& services) { forward<protocol::Create, protocol::Empty>(request, services); }
void move_path(Request& request, Services& services) { forward<protocol::Move, protocol::Empty>(request, services); }
void remove_path(Request& request, Services& services) {
  forward<protocol::Remove, protocol::Empty>(request, services);
}
void make_symlink(Request& request, Services& services) {
  forward<protocol::Symlink, protocol::Empty>(request, services);
}

}  // namespace sandpool::server
