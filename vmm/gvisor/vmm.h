// One runsc process, and below it gVisor's kernel, which holds the guest.
#pragma once

#include "vmm/vmm_process.h"

namespace sandpool::vmm::gvisor {

/// What every use of runsc starts with. It keeps all its files in its current folder.
std::vector<std::string> runsc_command(const std::string& binary, std::initializer_list<std::string_view> more);
/// The only container in that folder.
inline constexpr std::string_view kContainer = "sandbox";
/// The folders in a machine's for the parts that it is restored from, and for those that it saves.
inline constexpr std::string_view kImage = "image";
inline constexpr std::string_view kDump = "dump";

class GvisorVmm final : public VmmProcess {
 public:
  /// It is destroyed if it takes more of the host's memory than its confinement's bounds allow, even with no cgroup.
  GvisorVmm(Runtime runtime, const std::string& folder, std::string binary, Prepare prepare, OnExit on_exit);
  GvisorVmm(Runtime runtime, std::string binary, SurvivingVmm survivor, OnExit on_exit);

  /// runsc cannot get ready without also restoring, so nothing happens before this.
  io::Task<> start() override;
  void confirm() override;
  bool saves_network() const override { return false; }
  /// Releases before 2026 go on handling a host socket's events while they write down their state. An event in the
  /// middle of that leaves the socket marked as ready but on no list, and no `epoll_wait` ever reports it again.
  bool needs_quiet_channel() const override { return true; }
  void yield_cpu(bool yielding) override;
  io::Task<> save(std::string folder) override;
  /// The disk is part of the memory, and runsc stops the guest for itself while it saves that.
  store::PartReader read_ahead() override {
    return [](store::PartSink& /*sink*/) {};
  }
  io::Task<store::PartReader> freeze() override { return dump(); }
  int pid() const override;
  Gauge gauge() const override;

 private:
  /// gVisor's kernel. Its end is that of every process of the guest.
  struct Kernel {
    pid_t pid = 0;
    Fd process;
    std::vector<Fd> memory;  ///< The files that hold the guest's memory and all that it has written.
    std::atomic<int64_t> most_cpu{0};

    uint64_t bytes_held() const;
  };

  io::Task<> run() override { co_return; }  // what the daemon sends waits in the socket
  io::Task<> rejoin() override;
  bool find_kernel();
  bool has_family() const override { return true; }
  Fd open_channel() override { return io::duplicate(process_spec().channel); }
  void disconnect() override { watchdog_.cancel(); }
  io::Task<> reopen_workspace() override { throw Failure(Code::unsupported, "gVisor has no disks"); }
  io::Task<> set_paused(bool paused) override;
  io::Task<store::PartReader> dump() override;
  bool end_guest() override;
  void check_memory();

  std::string binary_;
  Prepare prepare_;
  std::shared_ptr<Kernel> kernel_;  // from `confirm` on
  io::Timer watchdog_;
};

}  // namespace sandpool::vmm::gvisor
