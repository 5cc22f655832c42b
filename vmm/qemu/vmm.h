// One QEMU process, driven through its control protocol.
#pragma once

#include "jail/forks/server.h"
#include "vmm/qemu/arguments.h"
#include "vmm/qemu/qmp.h"
#include "vmm/vmm_process.h"

namespace sandpool::vmm::qemu {

class QemuVmm final : public VmmProcess {
 public:
  /// The file with the migration stream that a machine is restored from, or null for a boot.
  using DeviceState = std::shared_ptr<Fd>;

  /// `prepare` gives the command line and the files from `kMemoryFd` on. With a `server` it can become one.
  QemuVmm(Runtime runtime, const std::string& folder, Setup setup, DeviceState devices, Prepare prepare, OnExit on_exit,
          std::shared_ptr<jail::forks::Server> server = nullptr);
  /// For a fork, `prepare` gives all files, and the way to start it.
  struct Forked {};
  QemuVmm(Runtime runtime, const std::string& folder, Setup setup, DeviceState devices, Prepare prepare, OnExit on_exit,
          Forked /*tag*/);
  QemuVmm(Runtime runtime, Setup setup, SurvivingVmm survivor, OnExit on_exit);

  void confirm() override;
  bool from_fork_server() const override { return forked_; }
  io::Task<> insert_volume(io::Workers& workers, VolumeFile volume) override;
  io::Task<> save(std::string folder) override;
  std::shared_ptr<ForkServer> become_server() override;
  Gauge gauge() const override;

 private:
  void on_launched() override;
  io::Task<> run() override;
  io::Task<> rejoin() override;
  void open_qmp(Fd socket, Qmp::Start start);
  Fd open_channel() override;
  io::Task<> set_paused(bool paused) override;
  io::Task<> reopen_workspace() override;
  io::Task<> swap_file(int set, std::string_view disk, const Fd& file, bool writable);
  io::Task<store::PartReader> dump() override;
  void disconnect() override { qmp_.reset(); }
  void on_qmp_event(std::string_view event, std::string_view status);

  Setup setup_;
  DeviceState devices_;
  bool forked_ = false;
  int volumes_ = 0;  ///< That have been inserted.
  Gauge forks_gauge_;
  /// The same open file as QEMU's, from the first dump on.
  Fd dump_writer_;
  std::optional<Qmp> qmp_;
  io::Promise<> running_{loop()};
  std::optional<io::Promise<>> migrated_;  ///< From the start of a `save`.
};

}  // namespace sandpool::vmm::qemu
