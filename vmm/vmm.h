// What a machine needs of a back end. Nothing here assumes a particular VMM, or that the guest has its own kernel.
#pragma once

#include "config/config.h"
#include "io/process.h"
#include "io/workers.h"
#include "jail/jail.h"
#include "store/parts.h"
#include "store/traits.h"
#include "vmm/program.h"
#include "vmm/volume_disks.h"

namespace sandpool::vmm {

/// Each kind of work that blocks has its own threads, so that a slow kind never holds up a launch.
struct Runtime {
  io::Loop& loop;
  io::Workers& launches;
  io::Workers& saves = launches;
  io::Workers& teardowns = launches;
  /// The parent of its process. With none, that is the daemon itself.
  supervisor::Supervisor* supervisor = nullptr;
  /// For a VMM that is to outlive the daemon: its owner's label and files. It is called on a worker.
  std::function<supervisor::Belongings()> belongings;
  /// For one that is restored, but not from a fork server.
  std::vector<VolumeFile> volumes;
};

/// What a template's machines are made from. A back end uses the parts that it needs.
struct MachineSpec {
  uint32_t vcpus = 1;
  uint64_t memory = 0;
  uint64_t disk = 0;
  std::string root;
  std::string kernel;
  std::string initramfs;  ///< Holds the agent too.
  std::string agent;
  VolumeDisks volume_disks;
  std::string scratch;    ///< A disk to boot with a copy of, instead of an empty one.
  std::string workspace;  ///< As for `Vmm::insert_workspace`, if the guest has one from its start.
};

inline constexpr std::string_view kVmmKind = "vmm";

/// What a later daemon must know of a VMM, beside its descriptors.
struct VmmLabel {
  std::string folder;
  jail::CgroupPaths cgroup;
  uint64_t memory_inode = 0;
  uint64_t memory_size = 0;
  uint64_t memory_limit = 0;
  bool from_fork_server = false;
  protocol::Bytes owners;  ///< Its owner's label.

  void fields(auto& v) {
    v.required("folder", folder);
    v.required("cgroup", cgroup);
    v.required("memory_inode", memory_inode);
    v.required("memory_size", memory_size);
    v.required("memory_limit", memory_limit);
    v.required("from_fork_server", from_fork_server);
    v.required("owners", owners);
  }
};

/// A VMM that has outlived a daemon.
struct SurvivingVmm {
  pid_t pid = 0;
  VmmLabel label;
  supervisor::Files files;
  std::shared_ptr<void> support;  ///< It is kept for longer than the process.
};

class ForkServer;

/// The process that runs one guest. Its owner cancels all its tasks when it exits or is to stop, and destroys it only
/// when they have ended.
class Vmm {
 public:
  /// It failed to launch, or ended by itself. The text includes its last words. It is not called from within a call on
  /// the VMM, nor after `stop`.
  using OnExit = std::function<void(std::string)>;

  /// Ends the process if `stop` has not, which may block.
  virtual ~Vmm() = default;

  /// Until this call the VMM only gets ready, and holds no guest state. The task ends when the guest is running.
  /// One that was taken over may have been left in the middle of any other task.
  virtual io::Task<> start() = 0;
  /// The agent has answered for the first time. Throws Failure if the VMM is not fit for use.
  virtual void confirm() {}
  /// While it yields, the VMM gets only the CPU time that nothing else wants. Valid in any state.
  virtual void yield_cpu(bool yielding) = 0;
  /// The file behind the guest's lane, or none. Once only, when it is running.
  virtual Fd take_lane() = 0;
  /// A new byte stream to the agent. The last one must be closed first. Throws Failure.
  virtual Fd connect() = 0;
  /// Writes a snapshot of a booted guest into `folder`. The VMM is then only fit to be stopped.
  virtual io::Task<> save(std::string folder) = 0;
  // A VMM whose guest has been restored takes the following tasks, one at a time.
  /// Each does nothing if the guest is in that state already. After a failure the VMM is only fit to be stopped.
  virtual io::Task<> pause() = 0;
  virtual io::Task<> resume() = 0;
  /// It is a clone of a fork server, whose guest was idle.
  virtual bool from_fork_server() const { return false; }
  /// Whether a pause cuts the channel without closing it.
  virtual bool cuts_channel() const { return false; }
  /// Otherwise it may be frozen only while its guest has no interface but the loopback.
  virtual bool saves_network() const { return true; }
  /// Whether nothing may pass on its channel, either way, during a `freeze`.
  virtual bool needs_quiet_channel() const { return false; }
  /// Puts that file, which is in the state folder and never changes, behind the guest's workspace disk. Once only.
  /// That may take a long copy, which is made on `workers`.
  virtual io::Task<> insert_workspace(io::Workers& workers, std::string image) = 0;
  /// Likewise for a volume, if its back end `swaps_disks`. A writable one must have been among those of its launch.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): a coroutine that overrides it needs the copy
  virtual io::Task<> insert_volume(io::Workers& /*workers*/, VolumeFile /*volume*/) {
    throw Failure(Code::unsupported, "its disks cannot change");
  }
  /// Of a core, where it has a cgroup for that.
  virtual void limit_cpu(uint64_t /*percent*/) {}
  /// The file behind its guest's scratch disk, if it has one.
  virtual std::string scratch_file() const { return {}; }
  /// Reads what can be read while the guest runs. It must come before each `freeze`, into the same sink.
  virtual store::PartReader read_ahead() = 0;
  /// Fixes the guest's state, and gives a reader for all that the sink still lacks. Whether or not that succeeds, the
  /// guest may be left paused, and must not be resumed before the reader has run.
  virtual io::Task<store::PartReader> freeze() = 0;
  /// For one from `restore_to_fork` that is paused. It blocks, and the VMM is then only fit to be stopped.
  virtual std::shared_ptr<ForkServer> become_server() { throw Failure(Code::unsupported, "it cannot be forked"); }

  /// Valid in any state. When the task ends, the VMM's processes and folder are gone.
  virtual io::Task<> stop() = 0;

  /// The end of what the VMM and the guest's console printed. Untrusted text.
  virtual std::string last_words() = 0;
  /// Null unless it can outlive the daemon. It does so only while this file is not blank. Once it is running.
  virtual std::shared_ptr<Fd> journal() const = 0;
  /// The start of that file, in the daemon's memory. Empty for a VMM that was taken over.
  virtual std::span<char> journal_page() const { return {}; }
  /// The supervisor's child, which may have others below it.
  virtual int child_pid() const = 0;
  /// The host process that holds the guest's memory, or 0.
  virtual int pid() const = 0;
  /// Tells what the machine uses of the host. It may be called on any thread, and after the machine's end.
  using Gauge = std::function<io::Usage()>;
  virtual Gauge gauge() const {
    return [pid = pid()] { return io::usage_of(pid); };
  }
};

/// A saved machine, loaded and ready to be cloned any number of times. Clones cannot alter it.
class Snapshot {
 public:
  virtual ~Snapshot() = default;
  /// Otherwise each clone has a copy of all of it.
  virtual bool shares_memory() const { return true; }
  /// The VMM makes `folder`, and keeps all its files there.
  virtual std::unique_ptr<Vmm> restore(Runtime runtime, const std::string& folder, Vmm::OnExit on_exit) const = 0;
  /// Likewise, for a VMM that is to become a fork server. It needs a supervisor.
  virtual std::unique_ptr<Vmm> restore_to_fork(Runtime runtime, const std::string& folder, Vmm::OnExit on_exit) const {
    return restore(std::move(runtime), folder, std::move(on_exit));
  }
};

/// A paused VMM whose clones are forks of its process. They may outlive it. Its end blocks.
class ForkServer : public Snapshot {
 public:
  virtual int pid() const = 0;
  /// Empty until it has failed to give a machine.
  virtual std::string failure() const = 0;
};

/// May be used from several threads at once.
class Backend {
 public:
  /// With no `policy` the program confines itself, and gets only the jail's limits.
  Backend(Program program, const jail::Jail& jail, const std::optional<jail::Policy>& policy);
  virtual ~Backend() = default;

  virtual std::string_view name() const = 0;
  /// `kvm`, `gvisor` or `emulated`.
  virtual std::string_view isolation() const = 0;
  const std::string& version() const { return program_.version; }
  /// The first call takes 20 ms.
  store::Traits traits() const;
  /// The jail's layers that its machines do without.
  jail::MissingLayers missing_layers() const;
  /// Otherwise it boots no kernel, and its disk is part of its memory.
  virtual bool has_own_kernel() const { return true; }
  /// Whether a machine can do any of its work before `start`, so that spares are of use.
  virtual bool starts_ahead() const { return true; }
  /// Whether a running machine can be given another file for a disk.
  virtual bool swaps_disks() const { return false; }
  /// Whether what it saves can be restored only on the same series of the host's kernel.
  virtual bool needs_same_kernel() const { return false; }
  /// Empty if its templates can have fork servers.
  virtual std::string why_no_forks() const { return "only emulated guests can be forked"; }
  /// What an operator should know of it, if anything.
  virtual std::string caveat() const { return {}; }
  /// All that a snapshot depends on besides the guest's files: a snapshot is reused only while this stays the same.
  virtual std::string fingerprint(const MachineSpec& spec) const = 0;

  virtual std::unique_ptr<Vmm> boot(Runtime runtime, const MachineSpec& spec, const std::string& folder,
                                    Vmm::OnExit on_exit) const = 0;
  virtual std::unique_ptr<Vmm> take_over(Runtime runtime, SurvivingVmm survivor, Vmm::OnExit on_exit) const = 0;
  /// Such a part is loaded into a sealed file in memory. The others stay on the disk.
  virtual bool keeps_in_memory(std::string_view part) const { return part != store::kScratchFile; }
  /// Loads what a machine saved or its readers gave. Blocks.
  virtual std::shared_ptr<const Snapshot> load(const MachineSpec& spec, store::Parts parts) const = 0;

 protected:
  const Program& program() const { return program_; }
  const jail::Jail& jail() const { return jail_; }
  jail::Confinement confinement(const jail::ResourceLimits& bounds) const { return {&jail_, rules_, bounds}; }

 private:
  Program program_;
  const jail::Jail& jail_;
  bool confines_itself_;
  std::shared_ptr<const jail::Rules> rules_;
};

}  // namespace sandpool::vmm
