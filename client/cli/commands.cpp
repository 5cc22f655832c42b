#include "client/cli/commands.h"

#include <unistd.h>

#include <csignal>

#include "client/cli/output.h"
#include "config/config.h"
#include "config/image_name.h"
#include "core/text.h"
#include "io/child.h"
#include "protocol/replies.h"

namespace sandpool::cli {
namespace {

using protocol::Map;
using protocol::Value;

protocol::Exec command(const Options& options) {
  if (options.argv.empty())
    throw Failure(Code::bad_request, "there is no command; give one after --, such as -- echo hello");
  protocol::Exec exec;
  exec.argv = options.argv;
  exec.env = variables(options);
  exec.cwd = options.cwd;
  exec.user = options.user;
  exec.timeout = duration(options.timeout, "--timeout");
  exec.stream = !options.json;
  exec.stdin_open = !options.no_stdin;
  return exec;
}

int await_command(Client& client, std::string_view op, Map arguments, const Options& options, Map more = {}) {
  const auto id = client.submit(op, std::move(arguments), show_output);
  const Value ended = client.feed(id, options.no_stdin ? -1 : STDIN_FILENO);
  more.insert(more.begin(), ended.entries().begin(), ended.entries().end());
  const Value result = std::move(more);
  if (options.json) {
    print_json(result);
  } else if (result["timed_out"].flag()) {
    warn("the command reached its timeout and was killed");
  } else if (result["oom_killed"].flag()) {
    warn("the command ran out of memory and was killed; give the sandbox more with --memory");
  } else if (result["exit_code"].number() != 0) {
    mention_refusals(result);
  }
  return static_cast<int>(std::min<uint64_t>(result["exit_code"].number(), 255));
}

protocol::LeaseTerms lease_terms(const Options& options) {
  protocol::LeaseTerms terms{.template_name = options.template_name,
                             .checkpoint = options.checkpoint,
                             .from_disk = options.from_disk ? std::optional(true) : std::nullopt,
                             .wait = duration(options.wait, "--wait"),
                             .ttl = duration(options.ttl, "--ttl"),
                             .labels = labels(options),
                             .idempotency_key = options.idempotency_key,
                             .read_only = options.read_only ? std::optional(true) : std::nullopt,
                             .network = network_rules(options),
                             .name = options.name,
                             .image = options.image,
                             .size = {options.vcpus, size(options.memory, "--memory"), size(options.disk, "--disk")},
                             .volumes = volume_mounts(options),
                             .bandwidth = size(options.bandwidth, "--bandwidth")};
  if (!options.secrets.empty()) std::erase(terms.secrets.emplace(options.secrets), "none");
  return terms;
}

StatusLine show_wait_for_image(Client& client, const Options& options) {
  const std::string image = ImageName(options.image.value()).whole;
  const Value stats = options.json ? Value() : client.call("stats");
  const auto is_of_it = [&](const Value& pool) { return pool["image"] == Value(image); };
  if (options.json || std::ranges::any_of(stats["pools"].items(), is_of_it)) return StatusLine("", [] { return ""; });
  warn(cat("making a template of ", image, ", which later sandboxes will reuse"));
  return StatusLine("getting the image");
}

/// A first use may wait minutes, and should not do so in silence.
StatusLine show_wait(Client& client, const Options& options, bool any_wait = true) {
  if (options.image) return show_wait_for_image(client, options);
  const std::string name = options.template_name.value_or("default");
  const auto step_in = [name](const Value& stats) {
    for (const Value& pool : stats["pools"].items()) {
      if (pool["template"].text() == name && !pool["step"].is_nil()) return pool["step"].text();
    }
    return std::string();
  };
  const std::string step = options.json || options.checkpoint ? "" : step_in(client.call("stats"));
  if (step.empty() && !any_wait) return StatusLine("", [] { return ""; });
  if (step.empty()) return StatusLine(options.workspace ? "sending the workspace" : "waiting for a sandbox");
  warn(cat("waiting for template ", name, " to be built (", step, ")"));
  return StatusLine("building", [options, step_in]() -> std::string {
    try {
      Client watcher = connect_if_running(options);
      watcher.set_timeout(std::chrono::seconds(1));
      return step_in(watcher.call("stats"));
    } catch (const Failure&) {
      return "";
    }
  });
}

int start_in_background(const Options& options) {
  const protocol::SpawnRequest spawn{command(options)};
  const Value process = connect(options).call("spawn", in_sandbox(options.sandbox, spawn));
  options.json ? print_json(process) : print_line(printable(process["process"].text()));
  return 0;
}

void start_daemon() {
  std::string said;
  try {
    io::run_tool(
        {{program_path("sandpoold"), "--on-demand"}, io::inherited_environment()},
        {.timeout = std::chrono::minutes(3), .on_line = [&](std::string_view line) { said += cat(line, "\n"); }});
  } catch (const Failure& failure) {
    throw Failure(Code::unavailable, said.empty() ? failure.what() : std::string(trim(said)));
  }
  std::fputs(said.c_str(), stderr);
}

}  // namespace

std::optional<protocol::Strings> network_rules(const Options& options) {
  if (options.network.empty()) return {};
  return options.network == protocol::Strings{"none"} ? protocol::Strings() : options.network;
}

std::optional<uint64_t> size(const std::optional<std::string>& text, std::string_view option) {
  if (!text) return {};
  if (const auto parsed = parse_size(*text)) return parsed;
  throw Failure(Code::bad_request, cat(option, " ", quote(*text), " is not a size; write it like 512M or 2GiB"));
}

protocol::StringMap variables(const Options& options) { return variables(options.env, "--env"); }

protocol::StringMap variables(const std::vector<std::string>& pairs, std::string_view option) {
  protocol::StringMap map;
  for (const std::string& pair : pairs) {
    const size_t equals = pair.find('=');
    if (equals == std::string::npos && std::getenv(pair.c_str()) == nullptr) {
      throw Failure(Code::bad_request,
                    cat(option, " ", quote(pair), " is not set here; export it, or write NAME=VALUE"));
    }
    map[pair.substr(0, equals)] = equals == std::string::npos ? environment(pair.c_str()) : pair.substr(equals + 1);
  }
  return map;
}

WorkspaceFiles workspace_files(const Options& options) { return {options.ignored, options.include, options.exclude}; }

protocol::Acquired acquire_sandbox(Client& client, const Options& options, protocol::Acquire terms) {
  const bool detached = terms.detached;
  static_cast<protocol::LeaseTerms&>(terms) = lease_terms(options);
  terms.detached = detached;
  const StatusLine status = show_wait(client, options);
  return options.workspace
             ? acquire_with_workspace(client, std::move(terms), *options.workspace, workspace_files(options))
             : client.acquire(std::move(terms));
}

void show_output(std::string_view event, std::string_view data) {
  StatusLine::end();
  write_all(event == "stderr" ? STDERR_FILENO : STDOUT_FILENO, data, "the output");
}

void mention_refusals(const Value& result) {
  if (result["network_refused"].is_nil()) return;
  for (const Value& target : result["network_refused"].items())
    warn(cat("the sandbox was not allowed to reach ", target.text(), "; see --network"));
}

std::optional<Millis> duration(const std::optional<std::string>& text, std::string_view option) {
  if (!text) return {};
  const bool bare_number = text->find_first_not_of("0123456789.") == std::string::npos;
  if (const auto parsed = parse_duration(bare_number ? *text + "s" : *text)) return parsed;
  throw Failure(Code::bad_request,
                cat(option, " ", quote(*text), " is not a duration of up to 365d; write it like 500ms, 30s, 5m or 2h"));
}

protocol::StringMap labels(const Options& options) {
  protocol::StringMap map;
  for (const std::string& pair : options.labels) {
    const size_t equals = pair.find('=');
    if (equals == std::string::npos)
      throw Failure(Code::bad_request, cat("--label ", quote(pair), " has no '='; write NAME=VALUE"));
    map[pair.substr(0, equals)] = pair.substr(equals + 1);
  }
  return map;
}

std::string show_labels(const protocol::StringMap& labels) {
  std::vector<std::string> pairs;
  for (const auto& [name, value] : labels) pairs.push_back(cat(name, "=", value));
  return join(pairs, ",");
}

std::string socket_path(const Options& options) {
  if (!options.socket.empty()) return options.socket;
  return environment("SANDPOOL_SOCKET").empty() ? socket_for_clients(load_config(options.config).socket)
                                                : default_socket();
}

Client connect_if_running(const Options& options) {
  Client client(socket_path(options));
  if (options.tenant) client.set_tenant(*options.tenant);
  client.set_on_traffic(StatusLine::add_bytes);
  return client;
}

Client connect(const Options& options) {
  try {
    return connect_if_running(options);
  } catch (const Failure& failure) {
    const bool is_named = !options.socket.empty() || !environment("SANDPOOL_SOCKET").empty();
    if (failure.error().code != Code::unavailable || is_named || socket_path(options) != default_socket()) throw;
  }
  start_daemon();
  return connect_if_running(options);
}

int run(const Options& options) {
  protocol::Exec exec = command(options);
  Client client = connect(options);
  if (options.workspace) {
    const protocol::Acquired box = acquire_sandbox(client, options, {{}, {options.user}});
    return await_command(client, "exec", in_sandbox(box.sandbox, std::move(exec)), options,
                         {{"warm", box.warm}, {"isolation", box.isolation}});
  }
  Map arguments = protocol::to_map(protocol::Run{lease_terms(options), std::move(exec)});
  // Its reply does not say when the command begins, so only a build is shown.
  const StatusLine status = show_wait(client, options, false);
  return await_command(client, "run", std::move(arguments), options);
}

int exec(const Options& options) {
  if (options.terminal) return shell(options);
  if (options.detach) return start_in_background(options);
  Map arguments = in_sandbox(options.sandbox, command(options));
  Client client = connect(options);
  return await_command(client, "exec", std::move(arguments), options);
}

int acquire(const Options& options) {
  Client client = connect(options);
  const protocol::Acquire terms{{.detached = true}, {options.user, options.cwd}, variables(options)};
  const Value result = protocol::to_map(acquire_sandbox(client, options, terms));
  try {
    std::signal(SIGPIPE, SIG_IGN);
    options.json ? print_json(result) : print_line(result["sandbox"].text());
  } catch (const Failure&) {
    if (!options.idempotency_key) client.release(result["sandbox"].text());  // nobody has learnt its id
    throw;
  }
  return 0;
}

int for_each_target(const Options& options, std::string_view op, const std::string& field, const std::string& done) {
  Client client = connect(options);
  protocol::Array succeeded;
  protocol::Array failed;
  for (const std::string& target : options.targets) {
    try {
      client.call(op, {{field, target}});
      succeeded.emplace_back(target);
    } catch (const Failure& failure) {
      if (options.all && failure.error().code == Code::not_found) continue;  // it has just ended by itself
      if (!options.json) print_error(failure.error(), false);
      failed.emplace_back(Map{{field, target}, {"error", protocol::error_value(failure.error())}});
    }
  }
  if (options.json) print_json(Map{{done, succeeded}, {"failed", failed}});
  return failed.empty() ? 0 : kFailureExit;
}

}  // namespace sandpool::cli
