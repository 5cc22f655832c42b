// A VMM that is driven over HTTP, and whose channel is vsock behind a Unix socket: Firecracker or Cloud Hypervisor.
//
// Both reopen a snapshot's files at their old paths. So every path is a fixed name in the machine's own folder, and
// the names of shared files are links to descriptors that the VMM is passed.
#pragma once

#include "vmm/http/client.h"
#include "vmm/process_machine.h"

namespace sandpool::vmm::http {

inline constexpr std::string_view kApiSocket = "api";
inline constexpr std::string_view kVsockSocket = "vsock";
inline constexpr uint32_t kGuestCid = 3;
inline constexpr std::string_view kKernelFile = "kernel";
inline constexpr std::string_view kInitramfsFile = "initramfs";

struct Disk {
  std::string_view name;  ///< Its file, and its serial number.
  bool read_only;
};

/// In the order in which the guest finds them. The last only holds a place, as a snapshot fixes the set of devices.
const std::vector<Disk>& disks();
/// All that the guest's kernel and the agent are told.
std::string kernel_options(std::string_view more);

/// Passes `file` to the VMM, which finds it under `name` in its folder.
void pass_file(ProcessMachine::Recipe& recipe, const OwnedFolder& own, std::string_view name, Fd file);
/// The files of a machine that is to boot.
void add_boot_files(ProcessMachine::Recipe& recipe, const OwnedFolder& own, const Blueprint& blueprint);

/// The memory and disks of a snapshot. Blocks.
class CloneFiles {
 public:
  CloneFiles(const Blueprint& blueprint, const std::string& folder);
  void add_to(ProcessMachine::Recipe& recipe, const OwnedFolder& own) const;

 private:
  Fd memory_;
  Fd root_;
  DiskCloner scratch_;
};

class HttpMachine final : public ProcessMachine {
 public:
  struct Script {
    std::string_view name;
    Requests start;
    Requests save;
    /// Runs on a worker after `save`, and moves the results from the machine's folder to the snapshot's.
    void (*keep)(const std::string& from, const std::string& to) = nullptr;
  };

  HttpMachine(Runtime runtime, const std::string& folder, Script script, Prepare prepare, Events events);

  void confirm() override;
  void save(const std::string& folder, std::function<void(Status)> done) override;

 private:
  void run() override;
  Fd open_channel() override;
  void disconnect() override { api_.reset(); }
  bool boots() const { return script_.keep != nullptr; }
  void request(const Requests& requests, io::Task done);

  Script script_;
  std::optional<Client> api_;
};

}  // namespace sandpool::vmm::http
