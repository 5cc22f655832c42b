#include "vmm/qemu/backend.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include <algorithm>
#include <filesystem>

#include "core/text.h"
#include "io/host.h"
#include "vmm/clone_files.h"
#include "vmm/qemu/arguments.h"
#include "vmm/qemu/vmm.h"

namespace sandpool::vmm::qemu {
namespace {

constexpr Requirement kQemu{"qemu", "qemu-system-x86_64", "QEMU emulator version ", "7.2",
                            "install the Debian package qemu-system-x86"};

/// Its firmware, and the emulator where that is a module.
jail::Policy policy_for(const Program& qemu, bool kvm) {
  namespace fs = std::filesystem;
  jail::Policy allowed = policy(kvm);
  const auto allow_first = [&](const std::vector<fs::path>& folders, const char* name) {
    const auto found = std::ranges::find_if(folders, [&](const fs::path& one) { return fs::exists(one / name); });
    if (found != folders.end()) allowed.allow_reading(*found / name);
  };
  std::vector<fs::path> data;
  io::run_tool({.argv = {qemu.path, "-L", "help"}},
               {.on_line = [&](std::string_view line) { data.emplace_back(line); }});
  for (const char* name : {"qboot.rom", "kvmvapic.bin", "linuxboot_dma.bin", "pvh.bin"}) allow_first(data, name);
  if (kvm) return allowed.allow_device("/dev/kvm");
  const fs::path prefix = fs::canonical(qemu.path).parent_path().parent_path();
  allow_first({prefix / "lib/x86_64-linux-gnu/qemu", prefix / "lib64/qemu", prefix / "lib/qemu"},
              "accel-tcg-x86_64.so");
  return allowed;
}

class QemuSnapshot final : public Snapshot, public std::enable_shared_from_this<QemuSnapshot> {
 public:
  // QEMU opens the memory file for writing even to map it privately. The seals are what protect the template.
  QemuSnapshot(const Setup& setup, jail::Confinement confinement, std::shared_ptr<const jail::Rules> servers_rules,
               const MachineSpec& spec, store::Parts parts)
      : setup_(setup),
        spec_(spec),
        confinement_(std::move(confinement)),
        servers_rules_(std::move(servers_rules)),
        files_(spec, std::move(parts)),
        stream_(std::make_shared<Fd>(files_.part(store::kStateFile))) {}

  std::unique_ptr<Vmm> restore(Runtime runtime, const std::string& folder, Vmm::OnExit on_exit) const override {
    return make(std::move(runtime), folder, std::move(on_exit), nullptr);
  }

  std::unique_ptr<Vmm> restore_to_fork(Runtime runtime, const std::string& folder, Vmm::OnExit on_exit) const override {
    auto server = std::make_shared<jail::forks::Server>(confinement_, servers_rules_, *runtime.supervisor);
    return make(std::move(runtime), folder, std::move(on_exit), std::move(server));
  }

 private:
  std::unique_ptr<Vmm> make(Runtime runtime, const std::string& folder, Vmm::OnExit on_exit,
                            std::shared_ptr<jail::forks::Server> server) const {
    const auto prepare = [self = shared_from_this(), volumes = runtime.volumes](const io::OwnedFolder& own) {
      QemuVmm::ProcessSpec process{restore_arguments(self->setup_, self->spec_, volumes), self->confinement_};
      self->files_.add_to(process, own);
      process.files[kMemoryFd] = self->files_.part(store::kMemoryFile);
      process.files[kRootFd] = self->files_.root();
      process.files[kStateFd] = self->files_.part(store::kStateFile);
      return process;
    };
    return std::make_unique<QemuVmm>(std::move(runtime), folder, setup_, stream_, prepare, std::move(on_exit),
                                     std::move(server));
  }

  Setup setup_;
  MachineSpec spec_;
  jail::Confinement confinement_;
  std::shared_ptr<const jail::Rules> servers_rules_;
  CloneFiles files_;
  QemuVmm::DeviceState stream_;
};

class QemuBackend final : public Backend {
 public:
  QemuBackend(const Program& qemu, const jail::Jail& jail, bool kvm)
      : Backend(qemu, jail, policy_for(qemu, kvm)),
        setup_{qemu.path, kvm, jail.config().enabled ? jail.config().disk_rate : 0, jail.config().disk_ops,
               qemu.release} {
    if (const auto rules = confinement({}).rules)
      servers_rules_ = std::make_shared<jail::Rules>(jail::forks::allow_forking(rules->policy()));
  }

  std::string why_no_forks() const override { return setup_.kvm ? Backend::why_no_forks() : ""; }

  bool swaps_disks() const override { return true; }
  std::string_view name() const override { return "qemu"; }
  std::string_view isolation() const override { return setup_.kvm ? "kvm" : "emulated"; }

  std::string caveat() const override {
    if (setup_.kvm) return {};
    return "guests are emulated, which is slow and not a hardware boundary: run hostile code on KVM, or without KVM on "
           "gVisor (backend = \"gvisor\")";
  }

  std::string fingerprint(const MachineSpec& spec) const override {
    return cat(program().fingerprint(), join(boot_arguments(setup_, spec, 0), " "), "\ndisk ", spec.disk);
  }

  std::unique_ptr<Vmm> boot(Runtime runtime, const MachineSpec& spec, const std::string& folder,
                            Vmm::OnExit on_exit) const override {
    const auto prepare = [setup = setup_, confinement = confinement(bounds_for(spec, 2)),
                          spec](const io::OwnedFolder& own) {
      add_boot_disk(own, spec, *confinement.jail);
      QemuVmm::ProcessSpec process{boot_arguments(setup, spec, setup.kvm ? 0 : io::measure_tsc_khz()), confinement};
      process.files[kMemoryFd] = io::create_sparse(own / store::kMemoryFile, spec.memory);
      process.files[kRootFd] = open_file(spec.root, O_RDONLY);
      process.files[kKernelFd] = open_file(spec.kernel, O_RDONLY);
      process.files[kInitramfsFd] = open_file(spec.initramfs, O_RDONLY);
      return process;
    };
    return std::make_unique<QemuVmm>(runtime, folder, setup_, nullptr, prepare, std::move(on_exit));
  }

  std::unique_ptr<Vmm> take_over(Runtime runtime, SurvivingVmm survivor, Vmm::OnExit on_exit) const override {
    return std::make_unique<QemuVmm>(runtime, setup_, std::move(survivor), std::move(on_exit));
  }

  std::shared_ptr<const Snapshot> load(const MachineSpec& spec, store::Parts parts) const override {
    return std::make_shared<QemuSnapshot>(setup_, confinement(bounds_for(spec, 2)), servers_rules_, spec,
                                          std::move(parts));
  }

 private:
  Setup setup_;
  std::shared_ptr<const jail::Rules> servers_rules_;
};

}  // namespace

jail::Policy policy(bool kvm) {
  jail::Policy allowed;
  allowed.allow_threads().allow_disk_images().allow_accepting().allow_calls("signalfd4 getdents64 getppid fadvise64");
  allowed.allow_call("madvise", 2, {MADV_DONTFORK, MADV_DONTDUMP, MADV_DODUMP, MADV_HUGEPAGE});
  return kvm ? allowed.allow_kvm() : allowed;
}

Program find_qemu(const Config& config) { return find_vmm(config, kQemu); }

std::unique_ptr<Backend> make_backend(const Config& config) {
  const Program program = find_qemu(config);
  // Children inherit this. Huge pages would round each of QEMU's small heaps and stacks up to 2 MiB.
  prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
  const bool try_kvm = config.qemu_accel != "emulated";
  const std::string problem = try_kvm ? io::kvm_problem() : "";
  if (config.qemu_accel == "kvm" && !problem.empty())
    throw Failure(Code::unsupported, "qemu.accel is kvm, but " + problem);
  return std::make_unique<QemuBackend>(program, jail::Jail::of(config), try_kvm && problem.empty());
}

}  // namespace sandpool::vmm::qemu
