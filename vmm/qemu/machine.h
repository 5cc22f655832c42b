// One QEMU process, from its launch on a worker to its removal on one.
#pragma once

#include "core/lifetime.h"
#include "io/child.h"
#include "vmm/machine.h"
#include "vmm/qemu/qmp.h"
#include "vmm/storage.h"

namespace sandpool::vmm::qemu {

/// In a snapshot's folder, beside the scratch disk.
inline constexpr std::string_view kMemoryFile = "memory";
inline constexpr std::string_view kStateFile = "devices";

class QemuMachine final : public Machine {
 public:
  struct Recipe {
    std::vector<std::string> argv;
    std::vector<Fd> files;  ///< From `kMemoryFd` on.
  };
  /// Runs on a worker, and puts the machine's files in its folder.
  using Prepare = std::function<Recipe(const OwnedFolder&)>;
  enum class Origin { boot, snapshot };

  QemuMachine(Runtime runtime, const std::string& folder, Origin origin, Prepare prepare, Events events);

  void start() override;
  void yield_cpu(bool yielding) override;
  Fd take_lane() override;
  void connect(std::function<void(Result<Fd>)> done) override;
  void save(const std::string& folder, std::function<void(Status)> done) override;
  void stop(io::Task done) override;
  std::string last_words() override;
  int pid() const override;

 private:
  struct Process;

  void on_launched(const Status& status);
  void watch();
  void run();
  void on_qmp_event(std::string_view event, std::string_view status);
  void finish_saving();
  void read_console();
  void fail(const std::string& what);
  void tear_down();

  Runtime runtime_;
  Origin origin_;
  Events events_;
  std::shared_ptr<Process> process_;  // a worker's alone until `launched_`, and again during the teardown
  bool launched_ = false;
  bool started_ = false;
  bool yielding_ = false;
  int pid_ = 0;
  std::optional<Qmp> qmp_;
  std::optional<io::Watch> console_;
  std::optional<io::Watch> exit_;
  std::string console_tail_;
  std::string save_folder_;
  std::function<void(Status)> on_saved_;
  io::Task on_stopped_;
  Lifetime lifetime_;
};

}  // namespace sandpool::vmm::qemu
