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
  HttpSnapshot(const Vmm& vmm, std::vector<std::string> argv, jail::Cell cell, const Blueprint& blueprint, Parts parts)
      : vmm_(vmm), argv_(std::move(argv)), cell_(std::move(cell)), files_(blueprint, std::move(parts)) {}

  bool shares_memory() const override { return !files_.parts().contains(kCopiedMemory); }

  std::unique_ptr<Machine> restore(Runtime runtime, const std::string& folder, Machine::Events events) const override {
    const auto prepare = [self = shared_from_this()](const OwnedFolder& own) {
      HttpMachine::Recipe recipe{self->argv_, self->cell_};
      self->files_.add_to(recipe, own);
      pass_file(recipe, own, protocol::guest::kRootSerial, self->files_.root());
      for (const auto& [name, file] : self->files_.parts()) {
        if (name != kScratchFile && name != kLaneFile) pass_file(recipe, own, name, reopen(file));
      }
      return recipe;
    };
    return std::make_unique<HttpMachine>(runtime, folder, vmm_.script, Requests(), prepare, std::move(events));
  }

 private:
  const Vmm& vmm_;
  std::vector<std::string> argv_;
  jail::Cell cell_;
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
  HttpBackend(const Program& found, const jail::Jail& jail, const Vmm& vmm)
      : Backend(found, jail, jail::Policy(vmm.policy).allow_device("/dev/kvm")),
        vmm_(vmm),
        argv_(vmm.options),
        limiter_(limiter_for(jail.config())) {
    argv_.insert(argv_.begin(), found.path);
  }

  std::string_view name() const override { return vmm_.requirement.backend; }
  std::string_view isolation() const override { return "kvm"; }
  bool needs_same_kernel() const override { return vmm_.needs_same_kernel; }

  std::string fingerprint(const Blueprint& blueprint) const override {
    return cat(program().fingerprint(), describe(vmm_.boot(blueprint, limiter_)), "disk ", blueprint.disk,
               needs_same_kernel() ? "\nLinux " + io::kernel_series() : "");
  }

  std::unique_ptr<Machine> boot(Runtime runtime, const Blueprint& blueprint, const std::string& folder,
                                Machine::Events events) const override {
    jail::Bounds bounds = bounds_for(blueprint, kCopies);
    bounds.room += blueprint.memory;  // for `kCopiedMemory`
    const auto prepare = [argv = argv_, cell = cell(bounds), blueprint](const OwnedFolder& own) {
      HttpMachine::Recipe recipe{argv, cell};
      add_boot_disk(own, blueprint, *cell.jail);
      create_sparse(own / kMemoryFile, blueprint.memory);
      pass_file(recipe, own, protocol::guest::kRootSerial, open_file(blueprint.root, O_RDONLY));
      pass_file(recipe, own, kKernelFile, open_file(blueprint.kernel, O_RDONLY));
      pass_file(recipe, own, kInitramfsFile, open_file(blueprint.initramfs, O_RDONLY));
      return recipe;
    };
    return std::make_unique<HttpMachine>(runtime, folder, vmm_.script, vmm_.boot(blueprint, limiter_), prepare,
                                         std::move(events));
  }

  std::shared_ptr<const Snapshot> load(const Blueprint& blueprint, Parts parts) const override {
    if (vmm_.adapt != nullptr) vmm_.adapt(parts);
    return std::make_shared<HttpSnapshot>(vmm_, argv_, cell(bounds_for(blueprint, kCopies)), blueprint,
                                          std::move(parts));
  }

 private:
  const Vmm& vmm_;
  std::vector<std::string> argv_;
  std::string limiter_;
};

}  // namespace

jail::Policy common_policy() {
  jail::Policy policy;
  policy.allow_threads().allow_disk_images().allow_own_files().allow_kvm();
  return policy.allow_call("madvise", 2, {MADV_DONTFORK, MADV_DONTDUMP, MADV_HUGEPAGE, MADV_NOHUGEPAGE});
}

std::unique_ptr<Backend> make_backend(const Config& config, const Vmm& vmm) {
  const Program program = find_vmm(config, vmm.requirement);
  require_kvm(vmm.script.name);
  return std::make_unique<HttpBackend>(program, jail::Jail::of(config), vmm);
}

}  // namespace sandpool::vmm::http
