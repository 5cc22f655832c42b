// The daemon as a whole: its parts, its connections, and its orderly end.
#pragma once

#include "io/hangups.h"
#include "sandboxes/parking.h"
#include "sandboxes/rescue.h"
#include "sandboxes/survivors.h"
#include "server/connection.h"
#include "server/listener.h"
#include "server/ops/handlers.h"
#include "server/state_dir.h"
#include "server/successor.h"

namespace sandpool::server {

class Server {
 public:
  /// Listens at once; templates are built in the background. Throws Failure if the daemon cannot start.
  Server(io::Loop& loop, Config& config, const vmm::Choices& backends, Inheritance inheritance,
         std::function<Config()> read_config, Successor successor);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  /// Reads the configuration on a worker. It takes effect as a whole, or not at all.
  void reload();
  /// Takes no new work, and gives open requests `limits.drain` to end. A second call ends that wait.
  void shut_down();
  /// From now on it shuts down once it has had no sandbox and no request for `limits.idle_exit`.
  void exit_when_idle(uint64_t requests_seen = 0, TimePoint last_busy = Clock::now());
  /// Every connection and machine is gone.
  bool finished() const { return stopped_ && stopped_->done() && connections_.empty(); }
  /// Once it has finished: an error if that has lost any sandbox that it should have kept.
  Status outcome() const { return stopped_.value().take_result(); }

 private:
  void accept(Fd socket);
  bool quiet() const;
  void trim_when_quiet(bool was_quiet);
  io::Task<> trim();
  io::Task<> reload_until_current();
  void configure_supervisor(Millis downtime);
  io::Task<> stop();
  io::Task<> let_requests_end();
  io::Task<> close_parts();

  // upgrade.cpp
  /// Ends when the new release is known to work. The daemon then hands over.
  io::Task<> upgrade();
  io::Task<> hand_over();

  io::Loop& loop_;
  Config& config_;
  std::function<Config()> read_config_;
  Successor successor_;
  StateDir state_dir_;
  sandboxes::Survivors survivors_;  ///< Only during the start.
  store::AsyncStore store_;
  std::optional<Listener> listener_;
  store::Archiver archiver_;
  network::HostNetwork network_;
  network::Secrets secrets_;
  machine::DiskWatch disk_;
  machine::Loader loader_;
  machine::Saver saver_;
  templates::Registry templates_;
  pool::Pool pool_;
  templates::ClientTemplates client_templates_;
  templates::Builds builds_;
  templates::ImageTemplates image_templates_;
  workspaces::Workspaces workspaces_;
  templates::OtherSizes other_sizes_;
  workspaces::Volumes volumes_;
  sandboxes::Provisioner provisioner_;
  sandboxes::Endings endings_;
  sandboxes::Sandboxes sandboxes_;
  sandboxes::Parking parking_;
  sandboxes::Rescue rescue_;
  Router router_;

  DaemonFacts facts_;
  PreviewGateway preview_gateway_;
  io::Hangups hangups_;
  QuotaCounter connected_;
  std::unordered_map<uint64_t, std::unique_ptr<Connection>> connections_;
  uint64_t last_connection_ = 0;
  std::optional<io::Task<>> stopped_;
  TimePoint drain_deadline_;
  io::Timer idle_timer_;
  io::Timer trim_timer_;
  uint64_t trimmed_memory_ = 0;
  bool reloading_ = false;
  bool reload_again_ = false;
  bool upgrading_ = false;
  bool handing_over_ = false;
  std::vector<pid_t> inherited_children_;
  Lifetime lifetime_;
  std::optional<io::Workers> upgrader_;
  io::Workers worker_;
  io::Gate tasks_;
};

}  // namespace sandpool::server
