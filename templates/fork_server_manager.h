// One template version's fork server: starting it, renewing it, and doing without it.
#pragma once

#include "io/gate.h"
#include "machine/origin.h"

namespace sandpool::templates {

class ForkServerManager {
 public:
  /// A client's template gives up its server, and so its memory, after this long with no new machine.
  static constexpr Millis kLongestIdle = std::chrono::minutes(10);

  struct Report {
    int pid = 0;  ///< 0 if machines are restored, and then there is a reason.
    std::string why_not;
    bool failed = false;
    uint64_t forks = 0;
    uint64_t servers = 0;
  };

  /// The server's machine gets a folder under `folder` while it is primed.
  ForkServerManager(io::Loop& loop, const Config& config, supervisor::Supervisor& parent, machine::LoadedSnapshot built,
                    std::shared_ptr<const TemplateConfig> settings, bool of_client, bool promoted, std::string folder);
  ForkServerManager(const ForkServerManager&) = delete;
  ForkServerManager& operator=(const ForkServerManager&) = delete;

  /// Ends when the first server is ready or has failed, or after `limits.start_timeout`. It ends at once if there is to
  /// be none, and for a client's template, whose new version must serve as soon as it is built. That template's first
  /// machine starts its server.
  io::Task<> start();
  /// Somebody needs a machine, so `start` ends now, whether or not there is a server.
  void stop_waiting() { first_outcome_.set(kOk); }
  /// The server for the next machine, or null. It starts the next server when that is due.
  /// The template has so many `machines`.
  const vmm::Snapshot* take(uint32_t machines);
  /// Takes up the configuration. Returns whether the forks that are not leased must go.
  bool reconfigure();
  Report report() const;
  /// Ends the server, but not its clones. The manager may be destroyed once this has ended.
  io::Task<> stop();

 private:
  io::Task<> renew();
  void take_up(std::shared_ptr<vmm::ForkServer> server, Fd exit);
  void give_up(const std::string& why);
  void drop_server();
  bool is_spent() const;
  void end_when_idle();

  io::Loop& loop_;
  const Config& config_;
  supervisor::Supervisor& parent_;
  machine::LoadedSnapshot built_;
  std::shared_ptr<const TemplateConfig> settings_;
  bool of_client_;
  std::string folder_;

  std::shared_ptr<vmm::ForkServer> server_;
  std::optional<io::Watch> exit_;
  std::shared_ptr<vmm::ForkServer> next_server_;  ///< Where the worker leaves a new one.
  TimePoint since_;
  TimePoint last_taken_;
  uint64_t forks_before_ = 0;
  Report report_;
  bool has_forked_ = false;  ///< Since it was last turned off.
  bool starting_ = false;
  bool is_replacement_ = false;  ///< Of the newest server, which may still be starting.
  TimePoint failed_;
  Millis retry_delay_{0};
  io::Promise<> first_outcome_;
  io::Timer patience_;
  io::Gate tasks_;
  std::optional<io::Workers> worker_;  ///< Only if the back end can fork.
};

}  // namespace sandpool::templates
