#include "vmm/qemu/backend.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/text.h"
#include "io/host.h"
#include "vmm/qemu/arguments.h"
#include "vmm/qemu/machine.h"

namespace sandpool::vmm::qemu {
namespace {

/// A descriptor with a file position of its own.
Fd reopen(const Fd& file) { return open_file(cat("/proc/self/fd/", file.get()), O_RDONLY); }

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
      for (const Fd* file : {&self->memory_, &self->root_, &self->state_}) recipe.files.push_back(reopen(*file));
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
  QemuBackend(Setup setup, std::string version) : setup_(std::move(setup)), version_(std::move(version)) {}

  std::string_view name() const override { return "qemu"; }
  std::string_view isolation() const override { return setup_.kvm ? "kvm" : "emulated"; }
  std::string version() const override { return version_; }

  std::string fingerprint(const Blueprint& blueprint) const override {
    struct stat binary {};
    check(stat(setup_.binary.c_str(), &binary), "cannot find", setup_.binary);
    return cat(version_, " ", binary.st_size, " ", binary.st_mtime, "\n", io::cpu_identity(),
               join(boot_arguments(setup_, blueprint, 0), " "), "\ndisk ", blueprint.disk);
  }

  std::unique_ptr<Machine> boot(Runtime runtime, const Blueprint& blueprint, const std::string& folder,
                                Machine::Events events) const override {
    const auto prepare = [setup = setup_, blueprint](const OwnedFolder& own) {
      format_scratch(own / kScratchFile, blueprint.disk);
      QemuMachine::Recipe recipe{boot_arguments(setup, blueprint, setup.kvm ? 0 : io::measure_tsc_khz())};
      const Fd& memory = recipe.files.emplace_back(open_file(own / kMemoryFile, O_RDWR | O_CREAT | O_EXCL));
      check(ftruncate(memory.get(), static_cast<off_t>(blueprint.memory)), "cannot write", own / kMemoryFile);
      for (const std::string& path : {blueprint.root, blueprint.kernel, blueprint.initramfs}) {
        recipe.files.push_back(open_file(path, O_RDONLY));
      }
      return recipe;
    };
    return std::make_unique<QemuMachine>(runtime, folder, QemuMachine::Origin::boot, prepare, std::move(events));
  }

  std::shared_ptr<const Snapshot> load(const Blueprint& blueprint, const std::string& folder) const override {
    return std::make_shared<QemuSnapshot>(setup_, blueprint, folder);
  }

 private:
  Setup setup_;
  std::string version_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const QemuConfig& config) {
  const auto binary = find_program(config.binary);
  if (!binary) {
    throw Failure(Code::unsupported, cat("cannot find the program ", quote(config.binary),
                                         "; install the Debian package qemu-system-x86, or set qemu.binary"));
  }
  // Children inherit this. Huge pages would round each of QEMU's small heaps and stacks up to 2 MiB.
  prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
  const bool try_kvm = config.accel != "emulated";
  const std::string problem = try_kvm ? io::kvm_problem() : "";
  if (config.accel == "kvm" && !problem.empty()) throw Failure(Code::unsupported, "qemu.accel is kvm, but " + problem);
  return std::make_unique<QemuBackend>(Setup{*binary, try_kvm && problem.empty()}, io::qemu_version(*binary));
}

}  // namespace sandpool::vmm::qemu
