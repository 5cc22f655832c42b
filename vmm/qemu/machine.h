// One QEMU process, driven through its control protocol.
#pragma once

#include "vmm/process_machine.h"
#include "vmm/qemu/arguments.h"
#include "vmm/qemu/qmp.h"

namespace sandpool::vmm::qemu {

class QemuMachine final : public ProcessMachine {
 public:
  /// The migration stream that a machine is restored from, or null for a boot.
  using Origin = std::shared_ptr<const std::string>;

  /// `prepare` gives the command line and the files from `kMemoryFd` on.
  QemuMachine(Runtime runtime, const std::string& folder, Setup setup, Origin origin, Prepare prepare, Events events);

  void confirm() override;
  void save(const std::string& folder, std::function<void(Status)> done) override;

 private:
  void on_launched() override;
  void run() override;
  Fd open_channel() override;
  void set_paused(bool paused, std::function<void(Status)> done) override;
  void reopen_workspace(std::function<void(Status)> done) override;
  void dump(std::function<void(Result<Reader>)> done) override;
  void disconnect() override { qmp_.reset(); }
  void on_qmp_event(std::string_view event, std::string_view status);

  Setup setup_;
  Origin origin_;
  std::optional<Qmp> qmp_;
  std::string save_folder_;
  std::function<void(Status)> on_saved_;
};

}  // namespace sandpool::vmm::qemu
