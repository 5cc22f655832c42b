#include "vmm/http/backend.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "core/text.h"
#include "io/host.h"
#include "protocol/guest.h"
#include "vmm/clone_files.h"

namespace sandpool::vmm::http {
namespace {

class HttpSnapshot final : public Snapshot, public std::enable_shared_from_this<HttpSnapshot> {
 public:
  HttpSnapshot(const Flavour& vmm, std::vector<std::string> argv, jail::Confinement confinement,
               const MachineSpec& spec, store::Parts parts)
      : vmm_(vmm), argv_(std::move(argv)), confinement_(std::move(confinement)), files_(spec, std::move(parts)) {}

  bool shares_memory() const override { return !files_.parts().contains(kCopiedMemory); }

  std::unique_ptr<Vmm> restore(Runtime runtime, const std::string& folder, Vmm::Events events) const override {
    const auto prepare = [self = shared_from_this()](const io::OwnedFolder& own) {
      HttpVmm::ProcessSpec recipe{self->argv_, self->confinement_};
      self->files_.add_to(recipe, own);
      pass_file(recipe, own, protocol::guest::kRootSerial, self->files_.root());
      for (const auto& [name, file] : self->files_.parts()) {
        if (name != store::kScratchFile && name != store::kLaneFile) pass_file(recipe, own, name, io::reopen(file));
      }
      return recipe;
    };
    return std::make_unique<HttpVmm>(runtime, folder, vmm_.script, Requests(), prepare, std::move(events));
  }

 private:
  const Flavour& vmm_;
  std::vector<std::string> argv_;
  jail::Confinement confinement_;
  CloneFiles files_;
};

/// The third copy is what a VMM writes as it is saved.
constexpr uint64_t kCopies = 3;

// Both take the same form. A bucket holds a tenth of a second's worth.
std::string limiter_for(const JailConfig& limits) {
  const auto bucket = [](uint64_t rate) { return cat(R"({"size":)", rate / 10, R"(,"refill_time":100})"); };
  return limits.enabled ? cat(R"({"bandwidth":)", bucket(limits.disk_rate), R"(,"ops":)", bucket(limits.disk_ops), "}")
                        : "";
}

class HttpBackend final : public Backend {
 public:
  HttpBackend(const Program& found, const jail::Jail& jail, const Flavour& vmm)
      : Backend(found, jail, jail::Policy(vmm.policy).allow_device("/dev/kvm")),
        vmm_(vmm),
        argv_(vmm.options),
        limiter_(limiter_for(jail.config())) {
    argv_.insert(argv_.begin(), found.path);
  }

  std::string_view name() const override { return vmm_.requirement.backend; }
  std::string_view isolation() const override { return "kvm"; }
  bool needs_same_kernel() const override { return vmm_.needs_same_kernel; }

  std::string fingerprint(const MachineSpec& spec) const override {
    return cat(program().fingerprint(), describe(vmm_.boot(spec, limiter_)), "disk ", spec.disk,
               needs_same_kernel() ? "\nLinux " + io::kernel_series() : "");
  }

  std::unique_ptr<Vmm> boot(Runtime runtime, const MachineSpec& spec, const std::string& folder,
                            Vmm::Events events) const override {
    jail::ResourceLimits bounds = bounds_for(spec, kCopies);
    bounds.room += spec.memory;  // for `kCopiedMemory`
    const auto prepare = [argv = argv_, confinement = confinement(bounds), spec](const io::OwnedFolder& own) {
      HttpVmm::ProcessSpec recipe{argv, confinement};
      add_boot_disk(own, spec, *confinement.jail);
      io::create_sparse(own / store::kMemoryFile, spec.memory);
      pass_file(recipe, own, protocol::guest::kRootSerial, open_file(spec.root, O_RDONLY));
      pass_file(recipe, own, kKernelFile, open_file(spec.kernel, O_RDONLY));
      pass_file(recipe, own, kInitramfsFile, open_file(spec.initramfs, O_RDONLY));
      return recipe;
    };
    return std::make_unique<HttpVmm>(runtime, folder, vmm_.script, vmm_.boot(spec, limiter_), prepare,
                                     std::move(events));
  }

  std::shared_ptr<const Snapshot> load(const MachineSpec& spec, store::Parts parts) const override {
    if (vmm_.adapt != nullptr) vmm_.adapt(parts);
    return std::make_shared<HttpSnapshot>(vmm_, argv_, confinement(bounds_for(spec, kCopies)), spec, std::move(parts));
  }

 private:
  const Flavour& vmm_;
  std::vector<std::string> argv_;
  std::string limiter_;
};

}  // namespace

jail::Policy common_policy() {
  jail::Policy policy;
  policy.allow_threads().allow_disk_images().allow_own_files().allow_kvm();
  return policy.allow_call("madvise", 2, {MADV_DONTFORK, MADV_DONTDUMP, MADV_HUGEPAGE, MADV_NOHUGEPAGE});
}

std::unique_ptr<Backend> make_backend(const Config& config, const Flavour& vmm) {
  const Program program = find_vmm(config, vmm.requirement);
  require_kvm(vmm.script.name);
  return std::make_unique<HttpBackend>(program, jail::Jail::of(config), vmm);
}

}  // namespace sandpool::vmm::http
