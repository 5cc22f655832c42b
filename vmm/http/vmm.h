// A VMM that is driven over HTTP, and whose channel is vsock behind a Unix socket: Firecracker or Cloud Hypervisor.
//
// Both reopen a snapshot's files at their old paths. So every path is a fixed name in the machine's own folder, and
// the names of shared files are links to descriptors that the VMM is passed.
#pragma once

#include "vmm/http/client.h"
#include "vmm/vmm_process.h"

namespace sandpool::vmm::http {

inline constexpr std::string_view kApiSocket = "api";
inline constexpr std::string_view kVsockSocket = "vsock";
inline constexpr uint32_t kGuestCid = 3;
inline constexpr std::string_view kKernelFile = "kernel";
inline constexpr std::string_view kInitramfsFile = "initramfs";

/// Two files in memory that a VMM can write to. What it puts in the second is thrown away.
inline constexpr int kDumpFd = 3;
inline constexpr int kDiscardFd = 4;
/// It is made anew for each dump, and holds nothing but an empty file that is named `kCopiedMemory`.
inline constexpr std::string_view kDumpFolder = "dump";
/// Where Cloud Hypervisor puts memory that it does not leave in a file of ours.
inline constexpr std::string_view kCopiedMemory = "memory-ranges";

struct Disk {
  std::string name;  ///< Its file, and its serial number.
  bool read_only;
};

/// In the order in which the guest finds them.
std::vector<Disk> disks(const MachineSpec& spec);
/// Each is a link to a hole, or else to a volume that is there at the launch.
void add_volume_disks(const io::OwnedFolder& own, const VolumeDisks& counts, const std::vector<VolumeFile>& volumes,
                      bool boots);
/// All that the guest's kernel and the agent are told.
std::string kernel_options(const MachineSpec& spec, std::string_view more);

/// Passes `file` to the VMM, which finds it under `name` in its folder.
void pass_file(VmmProcess::ProcessSpec& process, const io::OwnedFolder& own, std::string_view name, Fd file);

class HttpVmm final : public VmmProcess {
 public:
  /// What differs between the VMMs.
  struct Script {
    std::string_view name;
    Requests restore;
    Requests save;
    /// Runs on a worker after `save`, and moves what the VMM has made to the snapshot's folder.
    void (*keep)(const std::string& from, const std::string& to);
    Requests pause;
    Requests resume;
    /// Its answer has the field `state`.
    Request describe;
    /// Whether a `pause` that was cut short must be sent again.
    bool repeats_pause = false;
    /// Has it open a disk's file again. With none, a workspace is copied into the file that the VMM has open.
    Requests (*reopen)(std::string_view disk) = nullptr;
    /// These follow `pause` in a checkpoint, and write to the folder `kDumpFolder`. They may be refused.
    Requests dump;
    /// Gives what was written there or to `kDumpFd`. `refusal` may be empty.
    void (*read_dump)(store::PartSink& sink, const std::string& folder, const Fd& file, const std::string& refusal);
  };

  /// With no `boot` requests, the machine is restored.
  HttpVmm(Runtime runtime, const std::string& folder, const Script& script, Requests boot, Prepare prepare,
          OnExit on_exit);
  HttpVmm(Runtime runtime, const Script& script, SurvivingVmm survivor, OnExit on_exit);

  void confirm() override;
  bool cuts_channel() const override { return true; }
  io::Task<> insert_workspace(io::Workers& workers, std::string image) override;
  io::Task<> insert_volume(io::Workers& workers, VolumeFile volume) override;
  io::Task<> save(std::string folder) override;

 private:
  void on_launched() override;
  io::Task<> run() override;
  io::Task<> rejoin() override;
  Fd open_channel() override;
  void disconnect() override { api_.reset(); }
  io::Task<> set_paused(bool paused) override;
  io::Task<> reopen_workspace() override;
  io::Task<store::PartReader> dump() override;
  /// For a worker, by whose time the process's id may be another's. It is invalid if the folder cannot be opened.
  std::shared_ptr<Fd> hold_inside() const;
  bool boots() const { return !boot_.empty(); }
  /// A refusal names the VMM.
  io::Task<> request(Requests requests);

  const Script& script_;
  Requests boot_;
  std::optional<Client> api_;
};

}  // namespace sandpool::vmm::http
