// The daemon as a whole: its connections, and its orderly end.
#pragma once

#include "io/hangups.h"
#include "server/connection.h"
#include "server/listener.h"
#include "server/router.h"
#include "server/state_dir.h"

namespace sandpool::server {

class Server {
 public:
  /// Listens at once; templates are built in the background. Throws Failure if the daemon cannot start.
  Server(io::Loop& loop, Config& config, const vmm::Choices& backends, Fd activated);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  /// Calls `read` on a worker. What it gives takes effect as a whole, or not at all.
  void reload(const std::function<Config()>& read);
  /// Takes no new work, and gives open requests `limits.drain` to end. A second call ends that wait.
  void shut_down();
  /// Every connection and machine is gone.
  bool finished() const { return stage_ == Stage::ending && connections_.empty() && pool_.idle() && store_.idle(); }
  /// Once it has finished: an error if that has lost any sandbox that it should have kept.
  Status outcome() const { return outcome_; }

 private:
  void accept(Fd socket);
  void continue_draining();
  bool quiet() const;
  void trim_when_quiet(bool was_quiet);

  Config& config_;
  StateDir state_dir_;
  store::AsyncStore store_;
  std::optional<Listener> listener_;
  machine::Loader loader_;
  pool::Pool pool_;
  sandboxes::Leases leases_;
  machine::Saver capturer_;
  sandboxes::Launcher starter_;
  sandboxes::Means means_;
  sandboxes::Branching branching_;
  sandboxes::Parking parking_;
  templates::ClientTemplates promotions_;
  templates::Builds builds_;
  workspaces::Workspaces workspaces_;
  io::Workers archivers_;
  Services services_;
  io::Hangups hangups_;
  QuotaCounter connected_;
  std::unordered_map<uint64_t, std::unique_ptr<Connection>> connections_;
  uint64_t last_connection_ = 0;
  enum class Stage { serving, draining, saving, ending } stage_ = Stage::serving;
  Status outcome_ = kOk;
  TimePoint drain_deadline_;
  io::Timer drain_timer_;
  io::Timer trim_timer_;
  uint64_t trimmed_memory_ = 0;
  bool reloading_ = false;
  bool reload_again_ = false;
  Lifetime lifetime_;
  io::Workers reloader_;
};

}  // namespace sandpool::server
