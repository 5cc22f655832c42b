#include "vmm/http/backend.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <nlohmann/json.hpp>

#include "core/text.h"
#include "io/host.h"
#include "protocol/guest.h"
#include "vmm/clone_files.h"

namespace sandpool::vmm::http {
namespace {

class HttpSnapshot final : public Snapshot, public std::enable_shared_from_this<HttpSnapshot> {
 public:
  HttpSnapshot(const Flavour& flavour, std::vector<std::string> argv, jail::Confinement confinement,
               const MachineSpec& spec, store::Parts parts)
      : flavour_(flavour),
        argv_(std::move(argv)),
        confinement_(std::move(confinement)),
        volume_disks_(spec.volume_disks),
        files_(spec, std::move(parts)) {}

  bool shares_memory() const override { return !files_.parts().contains(kCopiedMemory); }

  std::unique_ptr<Vmm> restore(Runtime runtime, const std::string& folder, Vmm::OnExit on_exit) const override {
    const auto prepare = [self = shared_from_this(), volumes = runtime.volumes](const io::OwnedFolder& own) {
      HttpVmm::ProcessSpec process{self->argv_, self->confinement_};
      self->files_.add_to(process, own);
      add_volume_disks(own, self->volume_disks_, volumes, false);
      pass_file(process, own, protocol::guest::kRootSerial, self->files_.root());
      for (const auto& [name, file] : self->files_.parts()) {
        if (name != store::kScratchFile && name != store::kLaneFile) pass_file(process, own, name, io::reopen(file));
      }
      return process;
    };
    return std::make_unique<HttpVmm>(runtime, folder, flavour_.script, Requests(), prepare, std::move(on_exit));
  }

 private:
  const Flavour& flavour_;
  std::vector<std::string> argv_;
  jail::Confinement confinement_;
  VolumeDisks volume_disks_;
  CloneFiles files_;
};

/// The third copy is what a VMM writes as it is saved.
constexpr uint64_t kCopies = 3;

// Both take the same form. A bucket holds a tenth of a second's worth.
nlohmann::json limiter_for(const JailConfig& limits) {
  if (!limits.enabled) return {};
  const auto bucket = [](uint64_t rate) { return nlohmann::json{{"size", rate / 10}, {"refill_time", 100}}; };
  return {{"bandwidth", bucket(limits.disk_rate)}, {"ops", bucket(limits.disk_ops)}};
}

class HttpBackend final : public Backend {
 public:
  HttpBackend(const Program& found, const jail::Jail& jail, const Flavour& flavour)
      : Backend(found, jail, jail::Policy(flavour.policy).allow_device("/dev/kvm")),
        flavour_(flavour),
        argv_(flavour.options),
        limiter_(limiter_for(jail.config())) {
    argv_.insert(argv_.begin(), found.path);
  }

  std::string_view name() const override { return flavour_.requirement.backend; }
  std::string_view isolation() const override { return "kvm"; }
  bool swaps_disks() const override { return flavour_.script.reopen != nullptr; }
  bool needs_same_kernel() const override { return flavour_.needs_same_kernel; }

  std::string fingerprint(const MachineSpec& spec) const override {
    return cat(program().fingerprint(), describe(flavour_.boot(spec, limiter_)), "disk ", spec.disk,
               needs_same_kernel() ? "\nLinux " + io::kernel_series() : "");
  }

  std::unique_ptr<Vmm> boot(Runtime runtime, const MachineSpec& spec, const std::string& folder,
                            Vmm::OnExit on_exit) const override {
    jail::ResourceLimits bounds = bounds_for(spec, kCopies);
    bounds.room += spec.memory;  // for `kCopiedMemory`
    const auto prepare = [argv = argv_, confinement = confinement(bounds), spec](const io::OwnedFolder& own) {
      HttpVmm::ProcessSpec process{argv, confinement};
      add_boot_disk(own, spec, *confinement.jail);
      add_volume_disks(own, spec.volume_disks, {}, true);
      io::create_sparse(own / store::kMemoryFile, spec.memory);
      pass_file(process, own, protocol::guest::kRootSerial, open_file(spec.root, O_RDONLY));
      pass_file(process, own, kKernelFile, open_file(spec.kernel, O_RDONLY));
      pass_file(process, own, kInitramfsFile, open_file(spec.initramfs, O_RDONLY));
      return process;
    };
    return std::make_unique<HttpVmm>(runtime, folder, flavour_.script, flavour_.boot(spec, limiter_), prepare,
                                     std::move(on_exit));
  }

  std::unique_ptr<Vmm> take_over(Runtime runtime, SurvivingVmm survivor, Vmm::OnExit on_exit) const override {
    return std::make_unique<HttpVmm>(runtime, flavour_.script, std::move(survivor), std::move(on_exit));
  }

  std::shared_ptr<const Snapshot> load(const MachineSpec& spec, store::Parts parts) const override {
    if (flavour_.adapt != nullptr) flavour_.adapt(parts);
    return std::make_shared<HttpSnapshot>(flavour_, argv_, confinement(bounds_for(spec, kCopies)), spec,
                                          std::move(parts));
  }

 private:
  const Flavour& flavour_;
  std::vector<std::string> argv_;
  nlohmann::json limiter_;
};

}  // namespace

jail::Policy common_policy() {
  jail::Policy policy;
  policy.allow_threads().allow_disk_images().allow_own_files().allow_kvm();
  return policy.allow_call("madvise", 2, {MADV_DONTFORK, MADV_DONTDUMP, MADV_HUGEPAGE, MADV_NOHUGEPAGE});
}

std::unique_ptr<Backend> make_backend(const Config& config, const Flavour& flavour) {
  const Program program = find_vmm(config, flavour.requirement);
  require_kvm(flavour.script.name);
  return std::make_unique<HttpBackend>(program, jail::Jail::of(config), flavour);
}

}  // namespace sandpool::vmm::http
