#include "vmm/gvisor/backend.h"

#include <fcntl.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "core/text.h"
#include "io/host.h"
#include "protocol/guest.h"
#include "vmm/clone_files.h"
#include "vmm/gvisor/vmm.h"

namespace sandpool::vmm::gvisor {
namespace {

using nlohmann::json;

// Older ones read no EROFS, and `ls` from Debian 12 fails on them.
constexpr Requirement kRunsc{"gvisor", "runsc", "runsc version ", "20240729",
                             "install the Debian package runsc (on Debian 12, from bookworm-backports)"};

constexpr int kRootFd = 3;
constexpr int kAgentFd = 4;
/// For gVisor's kernel itself, and for what the agent's limits leave out.
constexpr uint64_t kAllowance = 256 * kMiB;

/// The guest's disk is in the host's memory too. Each of its tasks is a process there, with a few threads.
jail::ResourceLimits bounds_of(const MachineSpec& spec) {
  return {
      .vcpus = spec.vcpus, .memory = 2 * spec.memory + spec.disk + kAllowance, .tasks = 1024 + 8 * spec.memory / kMiB};
}

/// The root is the image itself, and nothing else of the host's is mounted, so runsc starts no file server.
std::string container_spec(const MachineSpec& spec) {
  json capabilities = json::array();
  for (const char* name : {"CHOWN", "DAC_OVERRIDE", "DAC_READ_SEARCH", "FOWNER", "FSETID", "IPC_LOCK", "KILL", "MKNOD",
                           "NET_ADMIN", "NET_BIND_SERVICE", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_ADMIN",
                           "SYS_CHROOT", "SYS_NICE", "SYS_PTRACE", "SYS_RESOURCE"}) {
    capabilities.push_back(cat("CAP_", name));
  }
  const json process{
      {"user", {{"uid", 0}, {"gid", 0}}},
      {"args", json::array({"/init"})},
      {"env", json::array({cat(protocol::guest::kHostedMemory, "=", spec.memory),
                           cat(protocol::guest::kHostedDisk, "=", spec.disk)})},
      {"cwd", "/"},
      {"rlimits", json::array({{{"type", "RLIMIT_NOFILE"}, {"soft", 65536}, {"hard", 1048576}}})},
      {"capabilities", {{"bounding", capabilities}, {"effective", capabilities}, {"permitted", capabilities}}}};
  return json{{"ociVersion", "1.0.0"},
              {"annotations",
               {{"dev.gvisor.spec.rootfs.source", io::fd_path(kRootFd)}, {"dev.gvisor.spec.rootfs.type", "erofs"}}},
              {"process", process},
              {"root", {{"path", "root"}, {"readonly", true}}},
              // The agent mounts /proc itself. Its C library gives up if /proc/self/exe is there and is not a path.
              {"mounts", json::array({{{"destination", "/proc"}, {"type", "tmpfs"}}})}}
      .dump();
}

VmmProcess::ProcessSpec bundle(const io::OwnedFolder& own, const std::string& spec, std::vector<std::string> argv,
                               jail::Confinement confinement, Fd root) {
  write_text(own / "config.json", spec);
  make_folders(own / "root", 0700);
  VmmProcess::ProcessSpec process{std::move(argv), std::move(confinement)};
  process.files[kRootFd] = std::move(root);
  return process;
}

class GvisorSnapshot final : public Snapshot, public std::enable_shared_from_this<GvisorSnapshot> {
 public:
  GvisorSnapshot(std::string binary, jail::Confinement confinement, const MachineSpec& spec, store::Parts parts)
      : binary_(std::move(binary)),
        spec_(container_spec(spec)),
        confinement_(std::move(confinement)),
        files_(spec, std::move(parts)) {}

  bool shares_memory() const override { return false; }

  // runsc opens the checkpoint for reading, and its kernel gets no more than those descriptors.
  std::unique_ptr<Vmm> restore(Runtime runtime, const std::string& folder, Vmm::OnExit on_exit) const override {
    const auto prepare = [self = shared_from_this()](const io::OwnedFolder& own) {
      auto process = bundle(own, self->spec_, runsc_command(self->binary_, {"restore", "--image-path", kImage}),
                            self->confinement_, self->files_.root());
      self->files_.add_to(process, own);
      make_folders(own / kImage, 0700);
      int number = kRootFd;
      for (const auto& [name, file] : self->files_.parts()) {
        process.files[++number] = io::reopen(file);
        own.link(cat(kImage, "/", name), io::fd_path(number));
      }
      return process;
    };
    return std::make_unique<GvisorVmm>(runtime, folder, binary_, prepare, std::move(on_exit));
  }

 private:
  std::string binary_;
  std::string spec_;
  jail::Confinement confinement_;
  CloneFiles files_;
};

class GvisorBackend final : public Backend {
 public:
  using Backend::Backend;

  std::string_view name() const override { return kRunsc.backend; }
  std::string_view isolation() const override { return "gvisor"; }
  bool keeps_in_memory(std::string_view /*part*/) const override { return false; }
  bool has_own_kernel() const override { return false; }
  bool starts_ahead() const override { return false; }

  std::string caveat() const override {
    return "each sandbox gets a copy of its template's memory, and keeps its disk in memory";
  }

  std::string fingerprint(const MachineSpec& spec) const override {
    return cat(program().fingerprint(), join(runsc_command("", {}), " "), container_spec(spec), " cores ",
               io::usable_cores());
  }

  std::unique_ptr<Vmm> boot(Runtime runtime, const MachineSpec& spec, const std::string& folder,
                            Vmm::OnExit on_exit) const override {
    const auto prepare = [binary = program().path, confinement = confinement(bounds_of(spec)),
                          spec](const io::OwnedFolder& own) {
      auto process = bundle(own, container_spec(spec), runsc_command(binary, {"run", "--exec-fd", cat(kAgentFd)}),
                            confinement, open_file(spec.root, O_RDONLY));
      process.files[kAgentFd] = open_file(spec.agent, O_RDONLY);
      return process;
    };
    return std::make_unique<GvisorVmm>(runtime, folder, program().path, prepare, std::move(on_exit));
  }

  std::unique_ptr<Vmm> take_over(Runtime runtime, SurvivingVmm survivor, Vmm::OnExit on_exit) const override {
    return std::make_unique<GvisorVmm>(runtime, program().path, std::move(survivor), std::move(on_exit));
  }

  std::shared_ptr<const Snapshot> load(const MachineSpec& spec, store::Parts parts) const override {
    return std::make_shared<GvisorSnapshot>(program().path, confinement(bounds_of(spec)), spec, std::move(parts));
  }
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Config& config) {
  Program program = find_vmm(config, kRunsc);
  if (access("/proc/thread-self/children", R_OK) != 0) {
    throw Failure(Code::unsupported,
                  "gVisor's processes cannot be followed on this kernel; use one with CONFIG_PROC_CHILDREN");
  }
  if (const std::string problem = io::namespace_problem(); !problem.empty())
    throw Failure(Code::unsupported, "gVisor cannot run, as " + problem);
  return std::make_unique<GvisorBackend>(std::move(program), jail::Jail::of(config), std::nullopt);
}

}  // namespace sandpool::vmm::gvisor
