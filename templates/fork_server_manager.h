// One template version's fork server: starting it, renewing it, and doing without it.
#pragma once

#include "core/lifetime.h"
#include "io/task.h"
#include "templates/snapshots.h"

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
  ForkServerManager(io::Loop& loop, const Config& config, LoadedSnapshot built,
                    std::shared_ptr<const TemplateConfig> settings, bool of_client, bool promoted, std::string folder);
  ForkServerManager(const ForkServerManager&) = delete;
  ForkServerManager& operator=(const ForkServerManager&) = delete;

  /// `done` runs when the first server is ready or has failed, or after `limits.start_timeout`. It runs at once if
  /// there is to be none, and for a client's template, whose new version must serve as soon as it is built. That
  /// template's first machine starts its server.
  void start(io::Task done);
  /// Somebody needs a machine, so `done` runs soon, whether or not there is a server by then.
  void stop_waiting();
  /// The server for the next machine, or null. It starts the next server when that is due.
  /// The template has so many `machines`.
  const vmm::Snapshot* take(uint32_t machines);
  /// Takes up the configuration. Returns whether the forks that are not leased must go.
  bool reconfigure();
  Report report() const;
  /// Gives the work that is left, which blocks. It ends the server, but not its clones.
  io::Task stop();

 private:
  struct Started {
    std::shared_ptr<vmm::ForkServer> server;
    Fd exit;
  };

  void renew();
  void on_started(Started started);
  void give_up(const std::string& why);
  void drop_server();
  bool is_spent() const;
  void end_when_idle();

  io::Loop& loop_;
  const Config& config_;
  LoadedSnapshot built_;
  std::shared_ptr<const TemplateConfig> settings_;
  bool of_client_;
  std::string folder_;

  std::shared_ptr<vmm::ForkServer> server_;
  std::optional<io::Watch> exit_;
  std::shared_ptr<Started> started_;  ///< Where the worker leaves a new one.
  TimePoint since_;
  TimePoint last_taken_;
  uint64_t forks_before_ = 0;
  Report report_;
  bool has_forked_ = false;  ///< Since it was last turned off.
  bool starting_ = false;
  bool is_replacement_ = false;  ///< Of the newest server, which may still be starting.
  TimePoint failed_;
  Millis retry_delay_{0};
  io::Task on_first_outcome_;
  io::Timer patience_;
  std::shared_ptr<std::atomic<bool>> cancelled_ = std::make_shared<std::atomic<bool>>(false);
  std::shared_ptr<io::Workers> worker_;
  Lifetime lifetime_;
};

}  // namespace sandpool::templates
