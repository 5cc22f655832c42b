#include "vmm/http/backend.h"

#include <fcntl.h>

#include "core/text.h"
#include "protocol/guest.h"
#include "vmm/clone_files.h"

namespace sandpool::vmm::http {
namespace {

class HttpSnapshot final : public Snapshot, public std::enable_shared_from_this<HttpSnapshot> {
 public:
  HttpSnapshot(const Vmm& vmm, std::vector<std::string> argv, const Blueprint& blueprint, Parts parts)
      : vmm_(vmm), argv_(std::move(argv)), files_(blueprint, std::move(parts)) {}

  bool shares_memory() const override { return !files_.parts().contains(kCopiedMemory); }

  std::unique_ptr<Machine> restore(Runtime runtime, const std::string& folder, Machine::Events events) const override {
    const auto prepare = [self = shared_from_this()](const OwnedFolder& own) {
      HttpMachine::Recipe recipe{self->argv_};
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
  CloneFiles files_;
};

class HttpBackend final : public Backend {
 public:
  HttpBackend(const Program& found, const Vmm& vmm) : Backend(found), vmm_(vmm), argv_(vmm.options) {
    argv_.insert(argv_.begin(), found.path);
  }

  std::string_view name() const override { return vmm_.requirement.backend; }
  std::string_view isolation() const override { return "kvm"; }

  std::string fingerprint(const Blueprint& blueprint) const override {
    return cat(program().fingerprint(), describe(vmm_.boot(blueprint)), "disk ", blueprint.disk);
  }

  std::unique_ptr<Machine> boot(Runtime runtime, const Blueprint& blueprint, const std::string& folder,
                                Machine::Events events) const override {
    const auto prepare = [argv = argv_, blueprint](const OwnedFolder& own) {
      HttpMachine::Recipe recipe{argv};
      add_boot_disk(own, blueprint);
      create_sparse(own / kMemoryFile, blueprint.memory);
      pass_file(recipe, own, protocol::guest::kRootSerial, open_file(blueprint.root, O_RDONLY));
      pass_file(recipe, own, kKernelFile, open_file(blueprint.kernel, O_RDONLY));
      pass_file(recipe, own, kInitramfsFile, open_file(blueprint.initramfs, O_RDONLY));
      return recipe;
    };
    return std::make_unique<HttpMachine>(runtime, folder, vmm_.script, vmm_.boot(blueprint), prepare,
                                         std::move(events));
  }

  std::shared_ptr<const Snapshot> load(const Blueprint& blueprint, Parts parts) const override {
    return std::make_shared<HttpSnapshot>(vmm_, argv_, blueprint, std::move(parts));
  }

 private:
  const Vmm& vmm_;
  std::vector<std::string> argv_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Config& config, const Vmm& vmm) {
  const Program program = find_vmm(config, vmm.requirement);
  require_kvm(vmm.script.name);
  return std::make_unique<HttpBackend>(program, vmm);
}

}  // namespace sandpool::vmm::http
