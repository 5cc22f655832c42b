#include "vmm/qemu/backend.h"

#include <fcntl.h>
#include <sys/prctl.h>

#include "core/text.h"
#include "io/host.h"
#include "vmm/clone_files.h"
#include "vmm/qemu/arguments.h"
#include "vmm/qemu/machine.h"

namespace sandpool::vmm::qemu {
namespace {

constexpr Requirement kQemu{"qemu", "qemu-system-x86_64", "QEMU emulator version ", "7.2",
                            "install the Debian package qemu-system-x86"};

class QemuSnapshot final : public Snapshot, public std::enable_shared_from_this<QemuSnapshot> {
 public:
  // QEMU opens the memory file for writing even to map it privately. The seals are what protect the template.
  QemuSnapshot(const Setup& setup, const Blueprint& blueprint, Parts parts)
      : argv_(restore_arguments(setup, blueprint)),
        files_(blueprint, std::move(parts)),
        stream_(std::make_shared<std::string>(read_text(fd_path(files_.part(kStateFile).get())))) {}

  std::unique_ptr<Machine> restore(Runtime runtime, const std::string& folder, Machine::Events events) const override {
    const auto prepare = [self = shared_from_this()](const OwnedFolder& own) {
      QemuMachine::Recipe recipe{self->argv_};
      self->files_.add_to(recipe, own);
      recipe.files[kMemoryFd] = self->files_.part(kMemoryFile);
      recipe.files[kRootFd] = self->files_.root();
      recipe.files[kStateFd] = self->files_.part(kStateFile);
      recipe.files[kDumpFd] = memory_file("dump");
      return recipe;
    };
    return std::make_unique<QemuMachine>(runtime, folder, stream_, prepare, std::move(events));
  }

 private:
  std::vector<std::string> argv_;
  CloneFiles files_;
  QemuMachine::Origin stream_;
};

class QemuBackend final : public Backend {
 public:
  QemuBackend(const Program& qemu, bool kvm) : Backend(qemu), setup_{qemu.path, kvm} {}

  std::string_view name() const override { return "qemu"; }
  std::string_view isolation() const override { return setup_.kvm ? "kvm" : "emulated"; }

  std::string caveat() const override {
    if (setup_.kvm) return {};
    return "guests are emulated, which is slow and not a hardware boundary: run hostile code on KVM, or without KVM on "
           "gVisor (backend = \"gvisor\")";
  }

  std::string fingerprint(const Blueprint& blueprint) const override {
    return cat(program().fingerprint(), join(boot_arguments(setup_, blueprint, 0), " "), "\ndisk ", blueprint.disk);
  }

  std::unique_ptr<Machine> boot(Runtime runtime, const Blueprint& blueprint, const std::string& folder,
                                Machine::Events events) const override {
    const auto prepare = [setup = setup_, blueprint](const OwnedFolder& own) {
      add_boot_disk(own, blueprint);
      QemuMachine::Recipe recipe{boot_arguments(setup, blueprint, setup.kvm ? 0 : io::measure_tsc_khz())};
      recipe.files[kMemoryFd] = create_sparse(own / kMemoryFile, blueprint.memory);
      recipe.files[kRootFd] = open_file(blueprint.root, O_RDONLY);
      recipe.files[kKernelFd] = open_file(blueprint.kernel, O_RDONLY);
      recipe.files[kInitramfsFd] = open_file(blueprint.initramfs, O_RDONLY);
      return recipe;
    };
    return std::make_unique<QemuMachine>(runtime, folder, nullptr, prepare, std::move(events));
  }

  std::shared_ptr<const Snapshot> load(const Blueprint& blueprint, Parts parts) const override {
    return std::make_shared<QemuSnapshot>(setup_, blueprint, std::move(parts));
  }

 private:
  Setup setup_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Config& config) {
  const Program program = find_vmm(config, kQemu);
  // Children inherit this. Huge pages would round each of QEMU's small heaps and stacks up to 2 MiB.
  prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
  const bool try_kvm = config.qemu_accel != "emulated";
  const std::string problem = try_kvm ? io::kvm_problem() : "";
  if (config.qemu_accel == "kvm" && !problem.empty())
    throw Failure(Code::unsupported, "qemu.accel is kvm, but " + problem);
  return std::make_unique<QemuBackend>(program, try_kvm && problem.empty());
}

}  // namespace sandpool::vmm::qemu
