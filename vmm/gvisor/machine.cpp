#include "vmm/gvisor/machine.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "core/text.h"
#include "io/unix_socket.h"
#include "protocol/guest.h"

namespace sandpool::vmm::gvisor {
namespace {

namespace fs = std::filesystem;

constexpr Millis kMemoryCheck{250};

/// gVisor makes its memory file once to start, and again to restore. Only the last one is ever written to.
Fd open_memory(pid_t kernel) {
  std::error_code gone;
  for (fs::directory_iterator entry(cat("/proc/", kernel, "/fd"), gone); entry != fs::directory_iterator();
       entry.increment(gone)) {
    if (!fs::read_symlink(*entry, gone).string().starts_with("/memfd:runsc-memory")) continue;
    Fd file(open(entry->path().c_str(), O_PATH | O_CLOEXEC));
    if (struct stat status{}; fstat(file.get(), &status) == 0 && status.st_blocks > 0) return file;
  }
  return {};
}

uint64_t bytes_held(const Fd& file) {
  struct stat status {};
  return fstat(file.get(), &status) == 0 ? status.st_blocks * S_BLKSIZE : 0;
}

// A checkpoint cannot hold a socket that the guest has opened on the host, but a restore replaces stdin and stdout.
ProcessMachine::Recipe with_streams(ProcessMachine::Recipe recipe) {
  std::tie(recipe.channel, recipe.files[STDIN_FILENO]) = io::socket_pair();
  recipe.lane = fixed_size_memory("sandpool-lane", protocol::guest::kLaneSize);
  recipe.files[STDOUT_FILENO] = duplicate(recipe.lane);
  return recipe;
}

}  // namespace

// Without directfs, gVisor's kernel may not open host files at all. The platform is named so that it is never KVM.
std::vector<std::string> runsc_command(const std::string& binary, std::initializer_list<std::string_view> more) {
  std::vector<std::string> argv{binary,
                                "--root=runsc",
                                "--platform=systrap",
                                "--network=none",
                                "--directfs=false",
                                "--overlay2=none",
                                "--ignore-cgroups"};
  argv.insert(argv.end(), more.begin(), more.end());
  argv.emplace_back(kContainer);
  return argv;
}

GvisorMachine::GvisorMachine(Runtime runtime, const std::string& folder, std::string binary, uint64_t memory_limit,
                             Prepare prepare, Events events)
    : ProcessMachine(runtime, "runsc", folder, std::move(events)),
      binary_(std::move(binary)),
      memory_limit_(memory_limit),
      prepare_(std::move(prepare)),
      watchdog_(runtime.loop) {}

void GvisorMachine::start() {
  launch([prepare = std::move(prepare_)](const OwnedFolder& own) { return with_streams(prepare(own)); });
  ProcessMachine::start();
}

// What the daemon sends waits in the socket until the agent is there to read it.
void GvisorMachine::run() {
  report_running();
  watchdog_.after(kMemoryCheck, [this] { check_memory(); });
}

const std::shared_ptr<const GvisorMachine::Kernel>& GvisorMachine::kernel() const {
  if (kernel_ || ProcessMachine::pid() == 0) return kernel_;
  for (const pid_t pid : io::family_of(ProcessMachine::pid())) {
    Fd process = io::open_process(pid);
    if (Fd memory = open_memory(pid))
      return kernel_ = std::make_shared<Kernel>(Kernel{pid, std::move(process), std::move(memory)});
  }
  return kernel_;
}

int GvisorMachine::pid() const { return kernel() ? kernel()->pid : ProcessMachine::pid(); }

Machine::Gauge GvisorMachine::gauge() const {
  return [runsc = ProcessMachine::pid(), kernel = kernel()] {
    io::Usage total;
    if (runsc == 0) return total;
    for (const pid_t pid : io::family_of(runsc)) {
      const io::Usage usage = io::usage_of(pid);
      total = {total.cpu + usage.cpu, total.memory + usage.memory};
    }
    total.memory += kernel ? bytes_held(kernel->memory) : 0;
    return total;
  };
}

// The agent keeps commands within their memory, but it does not see every kind, and it is not trusted.
void GvisorMachine::check_memory() {
  const uint64_t used = kernel() ? bytes_held(kernel()->memory) + io::usage_of(kernel()->pid).memory : 0;
  if (used <= memory_limit_) return watchdog_.after(kMemoryCheck, [this] { check_memory(); });
  fail(cat("it took ", format_size(used), " of the host's memory, and its limit is ", format_size(memory_limit_),
           "; raise its template's memory"));
}

// Killing runsc would end the kernel too, but would leave nobody to wait for that.
bool GvisorMachine::end_guest() {
  if (!kernel()) return false;
  io::signal_process(kernel()->process, SIGKILL);
  return true;
}

void GvisorMachine::save(const std::string& folder, std::function<void(Status)> done) {
  finish_saving(
      [binary = binary_, from = this->folder(), to = folder] {
        make_folders(cat(from, "/", kImage), 0700);
        io::run_tool({.argv = runsc_command(binary, {"checkpoint", "--compression=none", "--image-path", kImage}),
                      .folder = from},
                     {.timeout = std::chrono::minutes(10)});
        fs::rename(cat(from, "/", kImage), cat(to, "/", kImage));
      },
      std::move(done));
}

}  // namespace sandpool::vmm::gvisor
