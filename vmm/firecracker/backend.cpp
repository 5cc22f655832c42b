#include "vmm/firecracker/backend.h"

#include <nlohmann/json.hpp>

#include "core/text.h"
#include "vmm/http/machine.h"
#include "vmm/program.h"

namespace sandpool::vmm::firecracker {
namespace {

using http::HttpMachine;
using nlohmann::json;

constexpr std::string_view kName = "Firecracker";
constexpr Requirement kFirecracker{"firecracker", "firecracker", "Firecracker v", "1.16.1",
                                   "put a release of Firecracker on the PATH"};

http::Request put(std::string path, const json& body) { return {"PUT", std::move(path), body.dump()}; }

/// Its seccomp filters stay on, as nothing here turns them off.
HttpMachine::Recipe command(const Program& program) {
  return {{program.path, "--api-sock", std::string(http::kApiSocket), "--level", "Error"}};
}

http::Requests boot_requests(const Blueprint& blueprint) {
  http::Requests requests{
      put("/machine-config", {{"vcpu_count", blueprint.vcpus}, {"mem_size_mib", blueprint.memory / kMiB}}),
      put("/boot-source", {{"kernel_image_path", http::kKernelFile},
                           {"initrd_path", http::kInitramfsFile},
                           {"boot_args", http::kernel_options("reboot=k pci=off")}})};
  for (const http::Disk& disk : http::disks()) {
    requests.push_back(put(cat("/drives/", disk.name), {{"drive_id", disk.name},
                                                        {"path_on_host", disk.name},
                                                        {"is_root_device", false},
                                                        {"is_read_only", disk.read_only}}));
  }
  requests.push_back(put("/vsock", {{"guest_cid", http::kGuestCid}, {"uds_path", http::kVsockSocket}}));
  requests.push_back(put("/actions", {{"action_type", "InstanceStart"}}));
  return requests;
}

http::Requests save_requests() {
  return {{"PATCH", "/vm", R"({"state":"Paused"})"},
          put("/snapshot/create", {{"snapshot_path", kStateFile}, {"mem_file_path", kMemoryFile}})};
}

void keep(const std::string& from, const std::string& to) {
  for (const std::string_view name : {kMemoryFile, kStateFile, kScratchFile}) keep_file(from, to, name);
}

class FirecrackerSnapshot final : public Snapshot, public std::enable_shared_from_this<FirecrackerSnapshot> {
 public:
  FirecrackerSnapshot(Program program, const Blueprint& blueprint, const std::string& folder)
      : program_(std::move(program)), files_(blueprint, folder), state_(sealed_copy(cat(folder, "/", kStateFile))) {}

  // Firecracker maps a memory file privately.
  std::unique_ptr<Machine> restore(Runtime runtime, const std::string& folder, Machine::Events events) const override {
    const auto prepare = [self = shared_from_this()](const OwnedFolder& own) {
      HttpMachine::Recipe recipe = command(self->program_);
      self->files_.add_to(recipe, own);
      http::pass_file(recipe, own, kStateFile, reopen(self->state_));
      return recipe;
    };
    const json load{{"snapshot_path", kStateFile},
                    {"mem_backend", {{"backend_type", "File"}, {"backend_path", kMemoryFile}}},
                    {"resume_vm", true}};
    return std::make_unique<HttpMachine>(runtime, folder, HttpMachine::Script{kName, {put("/snapshot/load", load)}},
                                         prepare, std::move(events));
  }

 private:
  Program program_;
  http::CloneFiles files_;
  Fd state_;
};

class FirecrackerBackend final : public Backend {
 public:
  explicit FirecrackerBackend(Program program) : program_(std::move(program)) {}

  std::string_view name() const override { return kFirecracker.backend; }
  std::string_view isolation() const override { return "kvm"; }
  std::string version() const override { return program_.version; }

  std::string fingerprint(const Blueprint& blueprint) const override {
    return cat(program_.fingerprint(), http::describe(boot_requests(blueprint)), "disk ", blueprint.disk);
  }

  std::unique_ptr<Machine> boot(Runtime runtime, const Blueprint& blueprint, const std::string& folder,
                                Machine::Events events) const override {
    const auto prepare = [program = program_, blueprint](const OwnedFolder& own) {
      HttpMachine::Recipe recipe = command(program);
      http::add_boot_files(recipe, own, blueprint);
      return recipe;
    };
    return std::make_unique<HttpMachine>(runtime, folder,
                                         HttpMachine::Script{kName, boot_requests(blueprint), save_requests(), keep},
                                         prepare, std::move(events));
  }

  std::shared_ptr<const Snapshot> load(const Blueprint& blueprint, const std::string& folder) const override {
    return std::make_shared<FirecrackerSnapshot>(program_, blueprint, folder);
  }

 private:
  Program program_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Config& config) {
  Program program = find_vmm(config, kFirecracker);
  require_kvm(kName);
  return std::make_unique<FirecrackerBackend>(std::move(program));
}

}  // namespace sandpool::vmm::firecracker
