#include "vmm/qemu/backend.h"

#include <fcntl.h>
#include <sys/prctl.h>

#include "core/text.h"
#include "io/host.h"
#include "vmm/program.h"
#include "vmm/qemu/arguments.h"
#include "vmm/qemu/machine.h"

namespace sandpool::vmm::qemu {
namespace {

constexpr Requirement kQemu{"qemu", "qemu-system-x86_64", "QEMU emulator version ", "7.2",
                            "install the Debian package qemu-system-x86"};

class QemuSnapshot final : public Snapshot, public std::enable_shared_from_this<QemuSnapshot> {
 public:
  // QEMU opens the memory file for writing even to map it privately. The seals are what protect the template.
  QemuSnapshot(const Setup& setup, const Blueprint& blueprint, const std::string& folder)
      : argv_(restore_arguments(setup, blueprint)),
        memory_(sealed_copy(cat(folder, "/", kMemoryFile))),
        state_(sealed_copy(cat(folder, "/", kStateFile))),
        root_(open_file(blueprint.root, O_RDONLY)),
        scratch_(cat(folder, "/", kScratchFile)) {}

  std::unique_ptr<Machine> restore(Runtime runtime, const std::string& folder, Machine::Events events) const override {
    const auto prepare = [self = shared_from_this()](const OwnedFolder& own) {
      self->scratch_.clone_to(own / kScratchFile);
      QemuMachine::Recipe recipe{self->argv_};
      recipe.files[kMemoryFd] = reopen(self->memory_);
      recipe.files[kRootFd] = reopen(self->root_);
      recipe.files[kStateFd] = reopen(self->state_);
      return recipe;
    };
    return std::make_unique<QemuMachine>(runtime, folder, QemuMachine::Origin::snapshot, prepare, std::move(events));
  }

 private:
  std::vector<std::string> argv_;
  Fd memory_;
  Fd state_;
  Fd root_;
  DiskCloner scratch_;
};

class QemuBackend final : public Backend {
 public:
  QemuBackend(Program program, bool kvm) : program_(std::move(program)), setup_{program_.path, kvm} {}

  std::string_view name() const override { return "qemu"; }
  std::string_view isolation() const override { return setup_.kvm ? "kvm" : "emulated"; }
  std::string version() const override { return program_.version; }

  std::string caveat() const override {
    if (setup_.kvm) return {};
    return "guests are emulated, which is slow and not a hardware boundary: run hostile code on KVM, or without KVM on "
           "gVisor (backend = \"gvisor\")";
  }

  std::string fingerprint(const Blueprint& blueprint) const override {
    return cat(program_.fingerprint(), join(boot_arguments(setup_, blueprint, 0), " "), "\ndisk ", blueprint.disk);
  }

  std::unique_ptr<Machine> boot(Runtime runtime, const Blueprint& blueprint, const std::string& folder,
                                Machine::Events events) const override {
    const auto prepare = [setup = setup_, blueprint](const OwnedFolder& own) {
      format_scratch(own / kScratchFile, blueprint.disk);
      QemuMachine::Recipe recipe{boot_arguments(setup, blueprint, setup.kvm ? 0 : io::measure_tsc_khz())};
      recipe.files[kMemoryFd] = create_sparse(own / kMemoryFile, blueprint.memory);
      recipe.files[kRootFd] = open_file(blueprint.root, O_RDONLY);
      recipe.files[kKernelFd] = open_file(blueprint.kernel, O_RDONLY);
      recipe.files[kInitramfsFd] = open_file(blueprint.initramfs, O_RDONLY);
      return recipe;
    };
    return std::make_unique<QemuMachine>(runtime, folder, QemuMachine::Origin::boot, prepare, std::move(events));
  }

  std::shared_ptr<const Snapshot> load(const Blueprint& blueprint, const std::string& folder) const override {
    return std::make_shared<QemuSnapshot>(setup_, blueprint, folder);
  }

 private:
  Program program_;
  Setup setup_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Config& config) {
  Program program = find_vmm(config, kQemu);
  // Children inherit this. Huge pages would round each of QEMU's small heaps and stacks up to 2 MiB.
  prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
  const bool try_kvm = config.qemu_accel != "emulated";
  const std::string problem = try_kvm ? io::kvm_problem() : "";
  if (config.qemu_accel == "kvm" && !problem.empty())
    throw Failure(Code::unsupported, "qemu.accel is kvm, but " + problem);
  return std::make_unique<QemuBackend>(std::move(program), try_kvm && problem.empty());
}

}  // namespace sandpool::vmm::qemu
