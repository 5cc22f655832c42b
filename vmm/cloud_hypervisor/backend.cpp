#include "vmm/cloud_hypervisor/backend.h"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <nlohmann/json.hpp>

#include "core/text.h"
#include "vmm/http/machine.h"
#include "vmm/program.h"

// By itself, Cloud Hypervisor copies all memory into each machine that it restores. But it leaves a shared map of a
// file out of a snapshot, and reads a machine's settings from the snapshot's folder. So a template boots on a shared
// map, and its clones are told to map the same bytes privately.
namespace sandpool::vmm::cloud_hypervisor {
namespace {

using http::HttpMachine;
using nlohmann::json;

constexpr std::string_view kName = "Cloud Hypervisor";
constexpr Requirement kCloudHypervisor{"cloud-hypervisor", "cloud-hypervisor", "cloud-hypervisor v", "53",
                                       "put a release of Cloud Hypervisor on the PATH"};

/// Its own names for the parts of a snapshot.
constexpr std::string_view kSettings = "config.json";
constexpr std::string_view kDevices = "state.json";
constexpr std::string_view kCopiedMemory = "memory-ranges";
constexpr std::string_view kOwnFolder = "file://.";

http::Request call(std::string_view action, const json& body = {}) {
  return {"PUT", cat("/api/v1/vm.", action), body.is_null() ? "" : body.dump()};
}

/// Its seccomp filters stay on, as nothing here turns them off.
HttpMachine::Recipe command(const Program& program) {
  return {{program.path, "--api-socket", cat("path=", http::kApiSocket)}};
}

http::Requests boot_requests(const Blueprint& blueprint) {
  json disks = json::array();
  for (const http::Disk& disk : http::disks()) {
    // A request has at most as many pages as its queue has entries. seccomp does not see what goes through a ring.
    disks.push_back({{"path", disk.name},
                     {"serial", disk.name},
                     {"readonly", disk.read_only},
                     {"image_type", "Raw"},
                     {"queue_size", disk.read_only ? 128 : 1024},
                     {"disable_io_uring", true},
                     {"disable_aio", true}});
  }
  const json zone{{"id", "ram"}, {"size", blueprint.memory}, {"file", kMemoryFile}, {"shared", true}};
  const json settings{{"cpus", {{"boot_vcpus", blueprint.vcpus}, {"max_vcpus", blueprint.vcpus}, {"nested", false}}},
                      {"memory", {{"size", 0}, {"thp", false}, {"zones", json::array({zone})}}},
                      {"payload",
                       {{"kernel", http::kKernelFile},
                        {"initramfs", http::kInitramfsFile},
                        {"cmdline", http::kernel_options("reboot=k")}}},
                      {"disks", disks},
                      {"vsock", {{"cid", http::kGuestCid}, {"socket", http::kVsockSocket}}},
                      {"serial", {{"mode", "Tty"}}},
                      {"console", {{"mode", "Off"}}}};
  return {call("create", settings), call("boot")};
}

void keep(const std::string& from, const std::string& to) {
  for (const std::string_view name : {kMemoryFile, kScratchFile, kDevices}) keep_file(from, to, name);
  if (access(cat(from, "/", kCopiedMemory).c_str(), F_OK) == 0) keep_file(from, to, kCopiedMemory);
  json settings = json::parse(read_text(cat(from, "/", kSettings)));
  settings.at("memory").at("zones").at(0).at("shared") = false;
  settings.at("payload").erase("initramfs");  // or each clone would open it
  write_text(cat(to, "/", kSettings), settings.dump());
}

class CloudHypervisorSnapshot final : public Snapshot, public std::enable_shared_from_this<CloudHypervisorSnapshot> {
 public:
  CloudHypervisorSnapshot(Program program, const Blueprint& blueprint, const std::string& folder)
      : program_(std::move(program)), files_(blueprint, folder) {
    struct stat copied {};
    shares_memory_ = stat(cat(folder, "/", kCopiedMemory).c_str(), &copied) != 0 || copied.st_size == 0;
    for (const std::string_view name : {kSettings, kDevices, kCopiedMemory}) {
      if (name != kCopiedMemory || !shares_memory_) parts_.emplace_back(name, sealed_copy(cat(folder, "/", name)));
    }
  }

  bool shares_memory() const override { return shares_memory_; }

  std::unique_ptr<Machine> restore(Runtime runtime, const std::string& folder, Machine::Events events) const override {
    const auto prepare = [self = shared_from_this()](const OwnedFolder& own) {
      HttpMachine::Recipe recipe = command(self->program_);
      self->files_.add_to(recipe, own);
      for (const auto& [name, file] : self->parts_) http::pass_file(recipe, own, name, reopen(file));
      return recipe;
    };
    HttpMachine::Script script{kName, {call("restore", {{"source_url", kOwnFolder}, {"resume", true}})}};
    return std::make_unique<HttpMachine>(runtime, folder, std::move(script), prepare, std::move(events));
  }

 private:
  Program program_;
  http::CloneFiles files_;
  std::vector<std::pair<std::string_view, Fd>> parts_;
  bool shares_memory_;
};

class CloudHypervisorBackend final : public Backend {
 public:
  explicit CloudHypervisorBackend(Program program) : program_(std::move(program)) {}

  std::string_view name() const override { return kCloudHypervisor.backend; }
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
      create_sparse(own / kMemoryFile, blueprint.memory);
      return recipe;
    };
    HttpMachine::Script script{
        kName, boot_requests(blueprint), {call("pause"), call("snapshot", {{"destination_url", kOwnFolder}})}, keep};
    return std::make_unique<HttpMachine>(runtime, folder, std::move(script), prepare, std::move(events));
  }

  std::shared_ptr<const Snapshot> load(const Blueprint& blueprint, const std::string& folder) const override {
    return std::make_shared<CloudHypervisorSnapshot>(program_, blueprint, folder);
  }

 private:
  Program program_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Config& config) {
  Program program = find_vmm(config, kCloudHypervisor);
  require_kvm(kName);
  return std::make_unique<CloudHypervisorBackend>(std::move(program));
}

}  // namespace sandpool::vmm::cloud_hypervisor
