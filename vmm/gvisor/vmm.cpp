#include "vmm/gvisor/vmm.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <thread>

#include "core/text.h"
#include "io/unix_socket.h"

namespace sandpool::vmm::gvisor {
namespace {

namespace fs = std::filesystem;

constexpr Millis kMemoryCheck{250};
constexpr Millis kLongestSave = std::chrono::minutes(10);

std::vector<Fd> open_memory(pid_t process) {
  std::vector<Fd> files;
  std::error_code gone;
  for (fs::directory_iterator entry(cat("/proc/", process, "/fd"), gone); entry != fs::directory_iterator();
       entry.increment(gone)) {
    const std::string name = fs::read_symlink(*entry, gone);
    if (name.starts_with("/memfd:runsc-memory")) files.push_back(open_file(entry->path(), O_PATH));
  }
  return files;
}

void explain_refusal(std::string_view line) {
  if (line.find("unsupported networking state") == std::string_view::npos) return;
  throw Failure(Code::conflict,
                "gVisor cannot save a sandbox while a connection to the network is open or still ending; close them, "
                "or try again in a minute");
}

// A checkpoint cannot hold a socket that the guest has opened on the host, but a restore replaces stdin and stdout.
VmmProcess::ProcessSpec with_streams(VmmProcess::ProcessSpec process) {
  std::tie(process.channel, process.files[STDIN_FILENO]) = io::socket_pair();
  process.files[STDOUT_FILENO] = process.make_lane();
  return process;
}

// runsc keeps a guest's state in a file, which would be wrong for good if it were killed halfway. So it goes on if the
// daemon is killed, and holds a lock on the machine's folder for which the next daemon waits.
void change_guest(io::Invocation runsc, const io::ToolOptions& options) {
  const Fd lock = open_file(runsc.folder, O_RDONLY | O_DIRECTORY);
  for (; flock(lock.get(), LOCK_EX | LOCK_NB) < 0; std::this_thread::sleep_for(Millis(10))) {
    if (options.stop.stop_requested()) throw Failure(Code::cancelled, "runsc was interrupted");
  }
  runsc.fds.at(STDIN_FILENO) = lock.get();
  runsc.outlives_parent = true;
  io::run_tool(std::move(runsc), options);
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

GvisorVmm::GvisorVmm(Runtime runtime, const std::string& folder, std::string binary, Prepare prepare, OnExit on_exit)
    : VmmProcess(std::move(runtime), "runsc", folder, std::move(on_exit)),
      binary_(std::move(binary)),
      prepare_(std::move(prepare)),
      watchdog_(loop()) {}

GvisorVmm::GvisorVmm(Runtime runtime, std::string binary, SurvivingVmm survivor, OnExit on_exit)
    : VmmProcess(std::move(runtime), "runsc", survivor.label.folder, std::move(on_exit)),
      binary_(std::move(binary)),
      watchdog_(loop()) {
  take_over(std::move(survivor));
  process_spec().kept.clear();
  find_kernel();
}

io::Task<> GvisorVmm::rejoin() {
  const io::Task<> resumed = set_paused(false);
  co_await resumed.result();  // it is refused if the guest is running
  co_await save_workers().run([this] { fs::remove_all(cat(folder(), "/", kDump)); });
}

io::Task<> GvisorVmm::start() {
  if (prepare_)
    launch([prepare = std::move(prepare_)](const io::OwnedFolder& own) { return with_streams(prepare(own)); });
  return VmmProcess::start();
}

uint64_t GvisorVmm::Kernel::bytes_held() const {
  uint64_t bytes = 0;
  for (const Fd& file : memory) {
    if (struct stat status{}; fstat(file.get(), &status) == 0) bytes += status.st_blocks * S_BLKSIZE;
  }
  return bytes;
}

bool GvisorVmm::find_kernel() {
  for (const pid_t pid : io::family_of(VmmProcess::pid())) {
    std::shared_ptr<Kernel> kernel(new Kernel{pid, io::open_process(pid), open_memory(pid)});
    if (kernel->memory.empty() || !kernel->process) continue;
    kernel_ = std::move(kernel);
    watchdog_.after(kMemoryCheck, [this] { check_memory(); });
    return true;
  }
  return false;
}

// No sooner, because a restore replaces the memory file that the kernel starts with.
void GvisorVmm::confirm() {
  if (kernel_ || find_kernel()) return;
  throw Failure(
      Code::unsupported,
      "the memory of this runsc's guests cannot be found, and so not limited; use a version that the manual names");
}

// The guest decides how many processes there are by the time that it is released, so its teardown does not yield.
void GvisorVmm::yield_cpu(bool yielding) {
  if (!yielding || !kernel_) VmmProcess::yield_cpu(yielding);
}

int GvisorVmm::pid() const { return kernel_ && live() ? kernel_->pid : VmmProcess::pid(); }

Vmm::Gauge GvisorVmm::gauge() const {
  return [runsc = VmmProcess::pid(), kernel = kernel_] {
    io::Usage total;
    if (runsc == 0 || !kernel) return total;
    for (const pid_t pid : io::family_of(runsc)) {
      const io::Usage usage = io::usage_of(pid);
      total = {total.cpu + usage.cpu, total.memory + usage.memory};
    }
    kernel->most_cpu = std::max(kernel->most_cpu.load(), total.cpu.count());  // one that ends takes its time with it
    return io::Usage{std::chrono::nanoseconds(kernel->most_cpu), total.memory + kernel->bytes_held()};
  };
}

// The agent keeps commands within their memory, but it does not see every kind, and it is not trusted.
void GvisorVmm::check_memory() {
  const uint64_t used = kernel_->bytes_held() + io::usage_of(kernel_->pid).memory;
  if (used > process_spec().confinement.bounds.memory || ran_out_of_memory()) return fail_for_memory();
  watchdog_.after(kMemoryCheck, [this] { check_memory(); });
}

// Killing runsc would end the kernel too, but would leave nobody to wait for that.
bool GvisorVmm::end_guest() {
  if (!kernel_) return false;
  io::signal_process(kernel_->process, SIGKILL);
  return true;
}

io::Task<> GvisorVmm::save(std::string folder) {
  allow_exit();
  const io::Invocation runsc{
      .argv = runsc_command(binary_, {"checkpoint", "--compression=none", "--image-path", kDump}),
      .folder = this->folder()};
  co_await save_workers().run([&](const std::stop_token& stop) {
    io::run_tool(runsc, {kLongestSave, stop});
    for (const auto& part : fs::directory_iterator(cat(runsc.folder, "/", kDump)))
      fs::rename(part, folder / part.path().filename());
  });
}

io::Task<> GvisorVmm::set_paused(bool paused) {
  const io::Invocation runsc{.argv = runsc_command(binary_, {paused ? "pause" : "resume"}), .folder = folder()};
  return save_workers().run([runsc](const std::stop_token& stop) { change_guest(runsc, {.stop = stop}); });
}

io::Task<store::PartReader> GvisorVmm::dump() {
  const io::Invocation runsc{
      .argv = runsc_command(binary_, {"checkpoint", "--leave-running", "--compression=none", "--image-path", kDump}),
      .folder = folder()};
  return save_workers().run([runsc](const std::stop_token& stop) -> store::PartReader {
    const io::OwnedFolder dump_folder(cat(runsc.folder, "/", kDump));
    change_guest(runsc, {kLongestSave, stop, explain_refusal});
    const auto files = std::make_shared<store::Parts>();
    for (const auto& part : fs::directory_iterator(dump_folder.path()))
      (*files)[part.path().filename()] = io::open_untrusted(part.path());
    return [files](store::PartSink& sink) {
      for (const auto& [name, file] : std::exchange(*files, {})) store::read_file(sink, name, file);
    };
  });
}

}  // namespace sandpool::vmm::gvisor
