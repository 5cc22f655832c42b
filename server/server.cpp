#include "server/server.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "core/logs/audit.h"
#include "core/logs/log.h"
#include "io/heap.h"
#include "io/unix_socket.h"

namespace sandpool::server {
namespace {

constexpr Millis kDrainPoll{10};
/// After the drain, how long clients have to read why their requests ended.
constexpr Millis kLastReplies{500};
constexpr Millis kTrimPoll{1000};
constexpr uint64_t kWorthTrimming = 2 * kMiB;

void turn_away(const Fd& socket, const Error& error) {
  if (audit::enabled()) audit::record("refused", {io::peer_uid(socket.get())}, {{"outcome", code_name(error.code)}});
  std::string frame;
  protocol::append_frame(frame, protocol::error_frame({}, error));
  ::send(socket.get(), frame.data(), frame.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

}  // namespace

Server::Server(io::Loop& loop, Config& config, const vmm::Choices& backends, Fd activated)
    : config_(config),
      state_dir_(config.state_dir),
      store_(loop, config, config.state_dir + "/checkpoints"),
      listener_(std::in_place, loop, std::move(activated), config.socket, config.socket_mode,
                [this](Fd socket) { accept(std::move(socket)); }),
      loader_(loop, config, backends, store_, state_dir_.sandboxes()),
      pool_(loop, config, backends, state_dir_.sandboxes()),
      leases_(loop, pool_, config),
      capturer_(loop, pool_, store_, loader_),
      starter_(loop, pool_),
      means_{loop, config, pool_, leases_, store_, loader_, capturer_, starter_},
      branching_(means_),
      parking_(means_),
      promotions_(means_),
      builds_(means_, promotions_, state_dir_.sandboxes()),
      workspaces_(means_, state_dir_.sandboxes()),
      archivers_(loop, Services::kMostArchives),
      services_{loop,       config,   pool_,       leases_, store_,      loader_,
                branching_, parking_, promotions_, builds_, workspaces_, archivers_},
      hangups_(loop,
               [this](uint64_t id) {
                 if (const auto found = connections_.find(id); found != connections_.end()) found->second->on_hangup();
               }),
      connected_(config, "connections", &Quota::connections),
      drain_timer_(loop),
      trim_timer_(loop),
      reloader_(loop, 1) {
  trim_when_quiet(false);
}

Server::~Server() {
  try {
    for (const auto& entry : connections_) entry.second->close();
  } catch (const std::exception& exception) {
    log::warning("cannot close a connection", {{"error", exception.what()}});
  }
}

void Server::accept(Fd socket) {
  const uint32_t limit = services_.config.limits.connections;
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
    services_.connections = connections_.size();
  });
  try {
    hangups_.add(socket.get(), id);
    connections_.emplace(id, std::make_unique<Connection>(services_, id, std::move(socket), forget));
  } catch (const std::exception& exception) {
    log::warning("cannot accept a connection", {{"error", exception.what()}});
  }
  services_.connections = connections_.size();
}

bool Server::quiet() const {
  return std::ranges::all_of(connections_, [](const auto& entry) { return entry.second->quiet(); });
}

// The allocator keeps freed buffers for speed, and would otherwise hold the memory of the busiest moment for ever.
void Server::trim_when_quiet(bool was_quiet) {
  trim_timer_.after(kTrimPoll, [this, was_quiet] {
    const bool is_quiet = quiet();
    if (!was_quiet || !is_quiet || io::usage_of(getpid()).memory < trimmed_memory_ + kWorthTrimming)
      return trim_when_quiet(is_quiet);
    archivers_.run(io::trim_heaps, lifetime_.guard([this](const Status& /*cannot fail*/) {
      trimmed_memory_ = io::usage_of(getpid()).memory;
      trim_when_quiet(false);
    }));
  });
}

void Server::reload(const std::function<Config()>& read) {
  if (std::exchange(reloading_, true)) return void(reload_again_ = true);
  const auto next = std::make_shared<std::pair<Config, vmm::Choices>>();
  const auto prepare = [read, next, running = config_] {
    require_reloadable(running, next->first = read());
    next->second = vmm::choose_backends(next->first);
  };
  reloader_.run(prepare, lifetime_.guard([this, read, next](const Status& status) {
    reloading_ = false;
    if (services_.stopping) return;
    ++services_.reloads;
    services_.reload_failure = status.ok() ? "" : status.error().message;
    if (status.ok()) {
      sandpool::reload(config_, next->first);
      log::set_level(config_.log_level);
      log::info("configuration reloaded");
      pool_.reconfigure(next->second);
    } else {
      log::error("the configuration was not reloaded, and the old one stays in force",
                 {{"error", services_.reload_failure}});
    }
    if (std::exchange(reload_again_, false)) reload(read);
  }));
}

void Server::shut_down() {
  const bool again = std::exchange(services_.stopping, true);
  const Millis patience = again ? Millis(0) : services_.config.limits.drain;
  log::info("shutting down", {{"drain", format_duration(patience)}});
  drain_deadline_ = Clock::now() + patience;
  if (again) return parking_.stop_waiting_for_room();
  stage_ = Stage::draining;
  listener_.reset();
  loader_.stop();
  pool_.drain();
  continue_draining();
}

// Idle connections stay until the end, because a request on one connection may use a sandbox that another holds.
void Server::continue_draining() {
  if (!quiet() && Clock::now() < drain_deadline_)
    return drain_timer_.after(kDrainPoll, [this] { continue_draining(); });
  if (stage_ == Stage::ending) {
    for (const auto& entry : connections_) entry.second->close();
    return;
  }
  stage_ = Stage::saving;
  parking_.put_away().then([this](Result<sandboxes::Parking::Losses> losses) {
    std::vector<std::string> lines{"these detached sandboxes could not be saved whole:"};
    for (const auto& [id, why] :
         losses.ok() ? losses.value() : sandboxes::Parking::Losses{{"any", losses.error().message}})
      lines.push_back(cat(id, ": ", printable(why)));
    if (lines.size() > 1) outcome_ = Error{Code::io_error, join(lines, "\n  ")};
    leases_.end_all();
    stage_ = Stage::ending;
    drain_deadline_ = Clock::now() + kLastReplies;
    continue_draining();
  });
}

}  // namespace sandpool::server
