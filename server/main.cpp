// sandpoold: its options, its signals, and the choice between serving and only preparing templates.
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdio>

#include "core/logs/audit.h"
#include "core/manual.h"
#include "io/heap.h"
#include "io/host.h"
#include "server/on_demand.h"
#include "server/server.h"
#include "server/service_manager.h"
#include "templates/configured.h"

namespace sandpool::server {
namespace {

struct Options {
  std::string config;
  std::optional<std::string> socket;
  std::optional<std::string> state_dir;
  std::optional<std::string> cache_dir;
  std::optional<std::string> backend;
  std::optional<std::string> log_level;
  std::optional<uint32_t> warm;
  std::optional<uint32_t> warm_max;
  std::optional<uint32_t> max;
  std::string handover_format;
  bool restart = false;
  bool on_demand = false;
  bool exit_when_idle = false;
  bool prepare = false;
  bool check = false;
  bool survey = false;
};

void declare(CLI::App& app, Options& options) {
  const auto not_empty = [](const std::string& path) { return std::string(path.empty() ? "give a path" : ""); };
  app.set_version_flag("--version", "sandpoold " SANDPOOL_VERSION);
  app.add_option("--config", options.config,
                 "TOML configuration (default: ~/.config/sandpool/sandpool.toml, if it exists)")
      ->type_name("FILE")
      ->check(not_empty);
  app.add_option("--socket", options.socket,
                 "Where to listen (default: $SANDPOOL_SOCKET, or $XDG_RUNTIME_DIR/sandpool/sandpool.sock)")
      ->type_name("PATH")
      ->check(not_empty);
  app.add_option("--state-dir", options.state_dir,
                 "Sandboxes' disks and checkpoints; one daemon each (default: ~/.local/state/sandpool)")
      ->type_name("DIR")
      ->check(not_empty);
  app.add_option("--cache-dir", options.cache_dir, "Images and snapshots; may be shared (default: ~/.cache/sandpool)")
      ->type_name("DIR")
      ->check(not_empty);
  app.add_option("--backend", options.backend, "What runs the templates that name no back end (default: auto)")
      ->check(CLI::IsMember(std::vector<std::string>(backend_names().begin(), backend_names().end())));
  app.add_option("--warm", options.warm, "Sandboxes to keep ready, for each template (default: 2 to 8, by demand)")
      ->check(CLI::Range(0U, kMostSandboxes));
  app.add_option("--warm-max", options.warm_max, "Let that number grow to this with demand")
      ->check(CLI::Range(0U, kMostSandboxes));
  app.add_option("--max", options.max, "The most sandboxes at once, for each template (default: 32)")
      ->check(CLI::Range(1U, kMostSandboxes));
  app.add_option("--log-level", options.log_level, "What to log (default: info)")
      ->check(CLI::IsMember({"debug", "info", "warning", "error"}));
  app.add_flag("--restart-on-crash", options.restart,
               "Run the daemon as a child, and start it again if it crashes, so that its sandboxes last under a "
               "service manager");
  app.add_flag("--exit-when-idle", options.exit_when_idle,
               "Stop after limits.idle_exit with no sandbox and no request (default: 15m)");
  app.add_flag("--on-demand", options.on_demand)->group("");                // from a client that has found no daemon
  app.add_option("--handover-format", options.handover_format)->group("");  // from a daemon that is being upgraded
  app.add_flag("--prepare", options.prepare, "Build the templates that are not cached, showing progress, and exit");
  app.add_flag("--check", options.check, "Check the configuration and exit");
  app.add_flag("--survey", options.survey,
               "List the back ends that this host can run, as `sandpool doctor` does, and exit");
}

Config configure(const Options& options) {
  Config config = load_config(options.config);
  config.socket = options.socket.value_or(config.socket);
  // Children start in folders of their own, so these two must not be relative.
  config.state_dir = std::filesystem::absolute(options.state_dir.value_or(config.state_dir));
  config.cache_dir = std::filesystem::absolute(options.cache_dir.value_or(config.cache_dir));
  config.backend = options.backend.value_or(config.backend);
  config.log_level = options.log_level.value_or(config.log_level);
  override_sizes(config, options.warm, options.max, options.warm_max);
  fit_memory(config, io::host_memory());
  return config;
}

/// Must come before any thread starts, so that all of them inherit the mask.
Fd take_signals(bool of_children) {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);  // if it were inherited as ignored, children could not be waited for
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGTERM, SIGINT, SIGHUP}) sigaddset(&signals, number);
  if (of_children) sigaddset(&signals, SIGCHLD);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  return Fd(check(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), "cannot watch for signals"));
}

/// Its number, or 0 if there is none.
uint32_t read_signal(int fd) {
  signalfd_siginfo signal{};
  return read(fd, &signal, sizeof signal) > 0 ? signal.ssi_signo : 0;
}

bool asks_to_stop(uint32_t signal) { return signal == SIGTERM || signal == SIGINT; }

/// A pipe would now read as an empty file, and so as the defaults.
Config configure_again(const Options& options) {
  if (std::filesystem::is_fifo(options.config))
    throw Failure(Code::bad_request, "the configuration came from a pipe; restart the daemon with a file");
  return configure(options);
}

void raise_descriptor_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, 131072));
  setrlimit(RLIMIT_NOFILE, &limit);
}

void prepare(const Config& config, const vmm::Choices& backends, Fd signals) {
  io::Loop loop;
  std::stop_source stop = io::new_stop_source();
  const io::Watch watch(loop, std::move(signals), [&] {
    if (asks_to_stop(read_signal(watch.fd()))) stop.request_stop();
  });
  io::Workers builder(loop, 1);
  for (size_t i = 0; i < backends.size(); ++i) {
    const TemplateConfig& settings = config.templates[i];
    const auto show = [&](std::string_view step) {
      std::fputs(cat("template ", settings.name, ": ", printable(step), "\n").c_str(), stderr);
    };
    templates::Recipe recipe = templates::configured_recipe(config, settings);
    const auto job = [&] {
      templates::prepare_template(config, recipe, backends[i].backend, {stop.get_token(), show});
    };
    if (const Status status = io::block_on(loop, builder.run(job)); !status.ok())
      throw Failure(Code::template_failed,
                    cat("template ", settings.name, " could not be built: ", status.error().message));
  }
}

void log_choices(const Config& config, const vmm::Choices& backends) {
  for (size_t i = 0; i < backends.size(); ++i) {
    const auto& [backend, why] = backends[i];
    log::info("back end chosen", {{"template", config.templates[i].name},
                                  {"backend", backend->name()},
                                  {"version", backend->version()},
                                  {"isolation", backend->isolation()},
                                  {"why", why.empty() ? "it was asked for" : why}});
  }
  for (const auto& [layer, why] : jail::Jail::of(config).missing_layers())
    log::warning("the jail lacks a layer", {{"layer", layer}, {"why", why}});
  if (const vmm::Backend& weakest = vmm::weakest(backends); weakest.isolation() == "emulated")
    log::warning(weakest.caveat() + ". `sandpool doctor` says how to get either");
}

void print_templates(const Config& config, const vmm::Choices& backends) {
  for (size_t i = 0; i < backends.size(); ++i) {
    const TemplateConfig& one = config.templates[i];
    std::puts(cat("template ", one.name, ": warm ", one.warm, one.warm_max > one.warm ? cat(" to ", one.warm_max) : "",
                  ", max ", one.max, ", vcpus ", one.vcpus, ", memory ", format_size(one.memory), ", disk ",
                  format_size(one.disk), ", back end ", backends[i].backend->name(), " (",
                  backends[i].backend->isolation(), ")")
                  .c_str());
    if (const std::string caveat = backends[i].backend->caveat(); !caveat.empty()) std::puts(("  " + caveat).c_str());
    std::vector<std::string> layers;
    for (const auto& lack : backends[i].backend->missing_layers()) layers.push_back(lack.first);
    if (!layers.empty())
      std::puts(cat("  its jail lacks ", join(layers, ", "), "; `sandpool doctor` says why").c_str());
  }
}

void serve(const Options& options, Config& config, const vmm::Choices& backends, Fd signals, Inheritance inheritance,
           Successor successor) {
  raise_descriptor_limit();
  io::keep_freed_buffers();
  if (!config.audit_log.empty()) audit::start(config.audit_log);
  io::Loop loop;
  const std::string address =
      inheritance.listener && !inheritance.owns_socket ? "from the service manager" : config.socket;
  Server server(
      loop, config, backends, std::move(inheritance), [options] { return configure_again(options); },
      std::move(successor));
  log::info("listening", {{"socket", address}, {"version", SANDPOOL_VERSION}, {"event_loop", io::engine()}});
  if (const std::string why = io::engine() == "epoll" ? io::io_uring_problem() : ""; !why.empty())
    log::warning("running on epoll", {{"why", why}});
  log_choices(config, backends);
  const io::Watch watch(loop, std::move(signals), [&] {
    const uint32_t signal = read_signal(watch.fd());
    if (signal == SIGHUP) server.reload();
    if (asks_to_stop(signal)) server.shut_down();
  });
  std::optional<FileWatch> config_watch;
  if (options.exit_when_idle) {
    server.exit_when_idle();
    config_watch.emplace(loop, options.config.empty() ? default_config_file() : options.config,
                         [&] { server.reload(); });
  }
  tell_manager("READY=1");
  io::wake_promptly();
  io::on_stray_exception([](const std::exception& exception) {
    log::error("an unexpected error was contained; please report it", {{"error", exception.what()}});
  });
  loop.run_until([&] { return server.finished(); });
  log::info("stopped");
  server.outcome().value();
}

/// Before the configuration is read, as that may come from a pipe.
void use_epoll_if_need_be(char** argv) {
  if (io::engine() == "epoll" || io::io_uring_problem().empty()) return;
  const std::string twin = libexec_path("sandpoold");
  check(execv(twin.c_str(), argv), "io_uring is not available, and the daemon for epoll does not start:", twin);
}

int run_daemon(int argc, char** argv) {
  CLI::App app(
      "Keeps a warm pool of microVMs and hands them out over a Unix socket. Runs in the foreground; SIGTERM stops it "
      "gracefully, and SIGHUP reloads its configuration.",
      "sandpoold");
  Options options;
  declare(app, options);
  manual::offer(app, 8);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (options.on_demand) {
    start_on_demand(load_config(""));
    return 0;
  }
  if (!options.survey && !options.check) use_epoll_if_need_be(argv);
  if (!options.handover_format.empty() && options.handover_format != handover_format()) {
    throw Failure(Code::unsupported,
                  cat("this release cannot take over running sandboxes of the format ", quote(options.handover_format),
                      "; stop the daemon, which saves the detached ones, and start it again"));
  }
  Inheritance inheritance = take_inheritance();
  Config config = configure(options);
  if (options.survey) {
    for (const vmm::Finding& finding : vmm::survey(config))
      std::puts(cat(finding.check, "\t", finding.status, "\t", printable(finding.detail)).c_str());
    return 0;
  }
  if ((options.check || !options.handover_format.empty()) && !config.audit_log.empty())
    audit::require_writable(config.audit_log);
  if (options.check) {
    print_templates(config, vmm::choose_backends(config));
    return 0;
  }
  const bool is_parent = options.restart && !options.prepare && !Successor::is_kept_running();
  if (is_parent) configure_again(options);
  Fd signals = take_signals(is_parent);
  jail::Jail::of(config).claim_cgroups();
  log::start(config.log_level, config.log_format);
  if (is_parent) return Successor(argv).keep_running(signals, inheritance.listener, config.limits.downtime);
  const vmm::Choices backends = vmm::choose_backends(config);
  options.prepare ? prepare(config, backends, std::move(signals))
                  : serve(options, config, backends, std::move(signals), std::move(inheritance), Successor(argv));
  return 0;
}

}  // namespace
}  // namespace sandpool::server

int main(int argc, char** argv) {
  sandpool::fill_standard_fds();
  try {
    const int code = sandpool::server::run_daemon(argc, argv);
    sandpool::audit::stop();
    sandpool::log::stop();
    return code;
  } catch (const std::exception& exception) {
    sandpool::audit::stop();
    sandpool::log::stop();
    std::fprintf(stderr, "sandpoold: %s\n", exception.what());
    return 1;
  }
}
