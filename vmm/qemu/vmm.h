// One QEMU process, driven through its control protocol.
#pragma once

#include "jail/forks/server.h"
#include "vmm/qemu/arguments.h"
#include "vmm/qemu/qmp.h"
#include "vmm/vmm_process.h"

namespace sandpool::vmm::qemu {

class QemuVmm final : public VmmProcess {
 public:
  /// The migration stream that a machine is restored from, or null for a boot.
  using Origin = std::shared_ptr<const std::string>;

  /// `prepare` gives the command line and the files from `kMemoryFd` on. With a `server` it can become one.
  QemuVmm(Runtime runtime, const std::string& folder, Setup setup, Origin origin, Prepare prepare, Events events,
          std::shared_ptr<jail::forks::Server> server = nullptr);
  /// For a fork, `prepare` gives all files, and the way to start it.
  struct Forked {};
  QemuVmm(Runtime runtime, const std::string& folder, Setup setup, Origin origin, Prepare prepare, Events events,
          Forked /*tag*/);

  void confirm() override;
  bool is_fork() const override { return forked_; }
  void save(const std::string& folder, std::function<void(Status)> done) override;
  std::shared_ptr<ForkServer> become_server() override;
  Gauge gauge() const override;

 private:
  void on_launched() override;
  void run() override;
  Fd open_channel() override;
  void set_paused(bool paused, std::function<void(Status)> done) override;
  void reopen_workspace(std::function<void(Status)> done) override;
  void dump(std::function<void(Result<store::PartReader>)> done) override;
  void disconnect() override { qmp_.reset(); }
  void on_qmp_event(std::string_view event, std::string_view status);

  Setup setup_;
  Origin origin_;
  bool forked_ = false;
  Gauge forks_gauge_;
  /// The same open file as QEMU's, from the first dump on.
  Fd dump_writer_;
  std::optional<Qmp> qmp_;
  std::string save_folder_;
  std::function<void(Status)> on_saved_;
};

}  // namespace sandpool::vmm::qemu
