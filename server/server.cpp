#include "server/server.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "core/logs/audit.h"
#include "core/logs/log.h"
#include "io/heap.h"
#include "io/unix_socket.h"
#include "sandboxes/recovery.h"
#include "server/service_manager.h"

namespace sandpool::server {
namespace {

constexpr Millis kDrainPoll{10};
/// After the drain, how long clients have to read why their requests ended.
constexpr Millis kLastReplies{500};
constexpr Millis kIdlePoll{1000};
constexpr Millis kTrimPoll{1000};
constexpr uint64_t kWorthTrimming = 2 * kMiB;

void turn_away(const Fd& socket, const Error& error) {
  if (audit::enabled()) audit::record("refused", {io::peer_uid(socket.get())}, {{"outcome", code_name(error.code)}});
  std::string frame;
  protocol::append_frame(frame, protocol::error_frame({}, error));
  ::send(socket.get(), frame.data(), frame.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

}  // namespace

Server::Server(io::Loop& loop, Config& config, const vmm::Choices& backends, Inheritance inheritance,
               std::function<Config()> read_config, Successor successor)
    : loop_(loop),
      config_(config),
      read_config_(std::move(read_config)),
      successor_(std::move(successor)),
      state_dir_(config.state_dir),
      survivors_(state_dir_.supervisor()),
      store_(loop, config, config.state_dir + "/checkpoints",
             std::bind_front(&sandboxes::Survivors::pin_manifests, &survivors_)),
      listener_(std::in_place, loop, std::move(inheritance.listener), inheritance.owns_socket, config.socket,
                config.socket_mode, [this](Fd socket) { accept(std::move(socket)); }),
      archiver_(loop, store_, jail::Jail::of(config)),
      network_(loop, jail::Jail::of(config), config.network),
      secrets_(loop, jail::Jail::of(config), config.state_dir + "/secrets"),
      disk_(loop, state_dir_.sandboxes()),
      loader_(loop, config, backends, store_, state_dir_.sandboxes()),
      saver_(loop, store_, loader_, disk_),
      templates_(loop, config, state_dir_.supervisor(), state_dir_.sandboxes()),
      pool_(loop, config, backends, disk_, state_dir_.supervisor(), state_dir_.sandboxes()),
      client_templates_(loop, config, templates_, store_, loader_),
      builds_(loop, config, templates_, client_templates_, store_, loader_, state_dir_.sandboxes()),
      image_templates_(loop, config, templates_, builds_),
      workspaces_(loop, config, store_, templates_, state_dir_.sandboxes()),
      other_sizes_(loop, config, templates_, store_, loader_, state_dir_.sandboxes()),
      volumes_(loop, config, store_, templates_, config.state_dir + "/volumes", state_dir_.sandboxes()),
      provisioner_(loop, config, templates_, image_templates_, other_sizes_, pool_, loader_, workspaces_, volumes_,
                   disk_),
      endings_(loop, config.state_dir + "/endings"),
      sandboxes_(loop, config, templates_, workspaces_, provisioner_, saver_, store_, network_, secrets_,
                 state_dir_.supervisor(), endings_),
      parking_(loop, config.parking, sandboxes_),
      rescue_(loop, config, sandboxes_, pool_, disk_),
      router_(loop, sandboxes_),
      hangups_(loop,
               [this](uint64_t id) {
                 if (const auto found = connections_.find(id); found != connections_.end()) found->second->on_hangup();
               }),
      connected_(config, "connections", &Quota::connections),
      idle_timer_(loop),
      trim_timer_(loop),
      inherited_children_(std::move(inheritance.children)),
      worker_(loop, 1),
      tasks_(loop) {
  add_connection_ops(router_);
  add_sandbox_ops(router_, config, sandboxes_);
  add_command_ops(router_, config, sandboxes_);
  add_file_ops(router_, disk_);
  add_interaction_ops(router_);
  add_interpreter_ops(router_);
  add_checkpoint_ops(router_, sandboxes_, store_, loader_, archiver_);
  add_template_ops(router_, config, client_templates_, builds_);
  add_workspace_ops(router_, config, workspaces_, templates_, store_, disk_);
  add_volume_ops(router_, volumes_, disk_);
  add_secret_ops(router_, secrets_);
  add_preview_ops(router_, sandboxes_, preview_gateway_);
  add_daemon_ops(router_, config, facts_, sandboxes_, pool_, templates_, store_, loader_, disk_, network_.traffic(),
                 state_dir_);
  router_.add<"upgrade">([this](Request& /*request*/, protocol::Empty /*arguments*/) { return upgrade(); });
  router_.add<"shutdown">([this](Request& /*request*/, protocol::Empty /*arguments*/) {
    if (!stopped_) shut_down();
  });
  router_.require_complete();
  router_.set_drained(state_dir_.is_drained());
  if (router_.drained()) log::info("still draining, as the last daemon was");

  state_dir_.remove_machines_but(survivors_.folders());
  templates_.set_observer(pool_);
  templates_.configure(backends);
  client_templates_.add_stored();
  sandboxes::Recovery(sandboxes_, endings_, templates_, pool_, loader_, store_, jail::Jail::of(config),
                      state_dir_.supervisor())
      .run(std::move(survivors_));
  configure_supervisor(config.limits.downtime);
  trim_when_quiet(false);
}

void Server::configure_supervisor(Millis downtime) {
  const auto cgroups = [&jail = jail::Jail::of(config_)](pid_t supervisor) {
    protocol::Strings starts = jail.cgroups_of(supervisor);
    std::ranges::copy(jail.cgroups_of(getpid()), std::back_inserter(starts));
    return starts;
  };
  state_dir_.supervisor().configure(downtime, cgroups, jail::cgroup_claim());
}

Server::~Server() {
  try {
    for (const auto& entry : connections_) entry.second->close();
  } catch (const std::exception& exception) {
    log::warning("cannot close a connection", {{"error", exception.what()}});
  }
}

void Server::accept(Fd socket) {
  const uint32_t limit = config_.limits.connections;
  if (connections_.size() >= limit) {
    return turn_away(socket, {Code::overloaded,
                              cat("the daemon has ", limit, " connections; share one, or raise limits.connections")});
  }
  QuotaCounter::Permit permit;
  try {
    permit = connected_.take({io::peer_uid(socket.get())});
  } catch (const Failure& failure) {
    return turn_away(socket, failure.error());
  }
  const uint64_t id = ++last_connection_;
  const auto forget = lifetime_.guard([this, id, permit] {
    connections_.erase(id);
    facts_.connections = connections_.size();
  });
  const auto on_closed = [this, id, forget] {
    handing_over_ ? sandboxes_.let_go_held_by(id) : sandboxes_.end_held_by(id);
    loop_.post(forget);
  };
  try {
    hangups_.add(socket.get(), id);
    connections_.emplace(id, std::make_unique<Connection>(loop_, config_, router_, id, std::move(socket), on_closed));
  } catch (const std::exception& exception) {
    log::warning("cannot accept a connection", {{"error", exception.what()}});
  }
  facts_.connections = connections_.size();
}

bool Server::quiet() const {
  return std::ranges::all_of(connections_, [](const auto& entry) { return entry.second->quiet(); });
}

// The allocator keeps freed buffers for speed, and would otherwise hold the memory of the busiest moment for ever.
void Server::trim_when_quiet(bool was_quiet) {
  trim_timer_.after(kTrimPoll, [this, was_quiet] {
    std::erase_if(inherited_children_, [](pid_t child) { return waitpid(child, nullptr, WNOHANG) != 0; });
    const bool is_quiet = quiet();
    if (!was_quiet || !is_quiet || io::usage_of(getpid()).memory < trimmed_memory_ + kWorthTrimming)
      return trim_when_quiet(is_quiet);
    if (!tasks_.closed()) tasks_.spawn(trim());
  });
}

io::Task<> Server::trim() {
  co_await worker_.run(io::trim_heaps);
  trimmed_memory_ = io::usage_of(getpid()).memory;
  trim_when_quiet(false);
}

void Server::exit_when_idle(uint64_t requests_seen, TimePoint last_busy) {
  uint64_t requests = 0;
  for (const protocol::OpStats& op : router_.stats()) requests += op.count;
  if (requests != requests_seen || sandboxes_.count() > 0 || !quiet()) last_busy = Clock::now();
  if (router_.stopping()) return;
  if (elapsed(last_busy) >= config_.limits.idle_exit) return shut_down();
  idle_timer_.after(kIdlePoll, [this, requests, last_busy] { exit_when_idle(requests, last_busy); });
}

void Server::reload() {
  reload_again_ = true;
  if (!reloading_ && !router_.stopping()) tasks_.spawn(reload_until_current());
}

io::Task<> Server::reload_until_current() {
  for (reloading_ = true; std::exchange(reload_again_, false);) {
    Config next;
    const auto prepare = [&, running = config_] {
      require_reloadable(running, next = read_config_());
      vmm::Choices chosen = vmm::choose_backends(next);
      configure_supervisor(next.limits.downtime);
      return chosen;
    };
    Result<vmm::Choices> backends = co_await worker_.run(prepare).result();
    if (router_.stopping()) break;
    ++facts_.reloads;
    if (!backends.ok()) {
      facts_.reload_failure = backends.error().message;
      log::error("the configuration was not reloaded, and the old one stays in force",
                 {{"error", backends.error().message}});
      continue;
    }
    facts_.reload_failure.reset();
    sandpool::reload(config_, next);
    log::set_level(config_.log_level);
    log::info("configuration reloaded");
    pool_.apply_limits();
    io::contain([&] { templates_.configure(backends.value()); });
  }
  reloading_ = false;
}

void Server::shut_down() {
  tell_manager("STOPPING=1");
  const Millis patience = stopped_ ? Millis(0) : config_.limits.drain;
  log::info("shutting down", {{"drain", format_duration(patience)}});
  drain_deadline_ = Clock::now() + patience;
  stopped_ ? rescue_.stop_waiting_for_room() : void(stopped_ = stop());
}

// Idle connections stay until the end, because a request on one connection may use a sandbox that another holds.
io::Task<> Server::stop() {
  router_.refuse_new_work();
  io::contain([&] { state_dir_.note_drained(false); });
  listener_.reset();
  loader_.stop();
  templates_.stop();
  pool_.shut_down();
  co_await let_requests_end();

  parking_.stop();
  Result<sandboxes::Rescue::Losses> losses = co_await rescue_.save_all().result();
  sandboxes_.end_all();
  drain_deadline_ = Clock::now() + kLastReplies;
  co_await let_requests_end();
  for (const auto& entry : connections_) entry.second->close();
  co_await close_parts();

  std::vector<std::string> lines{"these detached sandboxes could not be saved whole:"};
  for (const auto& [id, why] : losses.value()) lines.push_back(cat(id, ": ", printable(why)));
  if (lines.size() > 1) throw Failure(Code::io_error, join(lines, "\n  "));
}

io::Task<> Server::let_requests_end() {
  while (!quiet() && Clock::now() < drain_deadline_) co_await io::sleep(loop_, kDrainPoll);
}

// Each part closes before those that it uses.
io::Task<> Server::close_parts() {
  const Error why{Code::shutting_down, "the daemon is shutting down"};
  co_await tasks_.close(why);
  co_await router_.close();
  co_await image_templates_.close();
  co_await other_sizes_.close();
  co_await client_templates_.close();
  sandboxes_.end_all();  // a caller may have got one meanwhile
  co_await parking_.close();
  co_await pool_.close();
  co_await templates_.close();
  co_await loader_.close();
  co_await network_.close();
  co_await secrets_.close();
  co_await store_.close();
}

}  // namespace sandpool::server
