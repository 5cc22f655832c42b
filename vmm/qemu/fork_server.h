// A paused QEMU that is forked for each machine, which so starts with the code that it has translated.
#pragma once

#include <mutex>

#include "jail/forks/server.h"
#include "vmm/qemu/descriptors.h"
#include "vmm/qemu/vmm.h"

namespace sandpool::vmm::qemu {

class QemuForkServer final : public ForkServer, public std::enable_shared_from_this<QemuForkServer> {
 public:
  /// What it takes over from the machine that it was.
  struct Inheritance {
    Setup setup;
    QemuVmm::DeviceState devices;
    jail::Confinement confinement;
    MappedFile memory;
    Fd root;
    std::string folder;
    std::shared_ptr<jail::forks::Server> server;
    std::unique_ptr<io::Child> process;  ///< After the server, so that it ends first.
  };

  /// Blocks.
  explicit QemuForkServer(Inheritance inherited);

  std::unique_ptr<Vmm> restore(Runtime runtime, const std::string& folder, Vmm::OnExit on_exit) const override;
  int pid() const override { return from_.process->pid(); }
  std::string failure() const override;

 private:
  VmmProcess::ProcessSpec prepare(const io::OwnedFolder& own) const;
  VmmProcess::Started fork(const io::Invocation& invocation, const jail::Cgroup& cgroup) const;

  Inheritance from_;
  std::vector<Descriptor> descriptors_;
  Fd scratch_;
  Fd workspace_;
  mutable std::mutex mutex_;
  mutable std::string failure_;
};

}  // namespace sandpool::vmm::qemu
