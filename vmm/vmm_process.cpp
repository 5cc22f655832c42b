#include "vmm/vmm_process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include "core/text.h"
#include "protocol/guest.h"
#include "vmm/clone_files.h"

namespace sandpool::vmm {
namespace {

constexpr size_t kConsoleTail = 16 * kKiB;
constexpr size_t kLastWords = 1 * kKiB;
constexpr Millis kOwnEndPatience{5000};

/// The name of each among the files that the supervisor keeps.
constexpr const char* kKeptConsole = "console";
constexpr const char* kKeptChannel = "channel";
constexpr const char* kKeptLane = "lane";
constexpr const char* kKeptDump = "dump";
constexpr const char* kKeptDiscard = "discard";

/// It does not own the descriptor.
std::shared_ptr<Fd> borrow(Fd& file) { return {std::shared_ptr<void>(), &file}; }

/// Leaves out the registers and call traces that follow a crash.
std::string essentials(std::string_view console) {
  std::vector<std::string_view> lines;
  for (const std::string_view line : split(console, '\n')) {
    if (!trim(line).empty()) lines.push_back(trim(line));
    if (line.find("Kernel panic") != std::string_view::npos || line.starts_with("KVM internal error") ||
        line.starts_with("panic: "))
      break;
  }
  const std::string text = join(lines, " | ");
  return text.substr(text.size() - std::min(text.size(), kLastWords));
}

}  // namespace

Fd VmmProcess::ProcessSpec::make_lane() {
  const Fd contents = std::exchange(lane, io::fixed_size_memory("lane", protocol::guest::kLaneSize));
  if (contents) io::copy_sparse(contents, lane, "a lane");
  return io::duplicate(lane);
}

Fd VmmProcess::ProcessSpec::make_output(std::shared_ptr<Fd>& kept, std::string_view name) {
  kept = std::make_shared<Fd>(io::memory_file(name));
  return io::duplicate(*kept);
}

struct VmmProcess::Process {
  std::optional<io::OwnedFolder> folder;
  std::unique_ptr<jail::Cgroup> cgroup;
  std::shared_ptr<void> support;
  std::unique_ptr<io::Child> child;  // after those, so that it ends first
  ProcessSpec spec;
  Fd console;
  std::shared_ptr<Fd> journal;
  std::shared_ptr<char> journal_page;

  void launch(const std::string& path, const Prepare& prepare, const Runtime& runtime) {
    spec = prepare(folder.emplace(path));
    for (const VolumeFile& volume : runtime.volumes) {
      if (volume.is_there_at_launch || volume.disk.writable) link_volume(path, volume);
      uint64_t& largest = spec.confinement.bounds.largest_file;
      if (volume.disk.writable) largest = std::max(largest, volume.size);
    }
    Pipe output = make_pipe();
    console = std::move(output.read);
    set_nonblocking(console.get());
    io::Invocation invocation{.argv = spec.argv,
                              .env = spec.env,
                              .folder = path,
                              .fds = {-1, output.write.get(), output.write.get()},
                              .own_session = false};
    const std::map<int, Fd> files = std::exchange(spec.files, {});
    for (const auto& [number, file] : files) {
      invocation.fds.resize(std::max<size_t>(invocation.fds.size(), number + 1), -1);
      invocation.fds[number] = file.get();
    }
    const auto& [jail, rules, bounds] = spec.confinement;
    if (jail != nullptr) cgroup = jail->make_cgroup(bounds, runtime.supervisor);
    Started started;
    if (spec.start) {
      started = std::exchange(spec.start, nullptr)(invocation, *cgroup);
    } else {
      started.child = jail != nullptr ? jail->start(invocation, rules.get(), bounds, cgroup.get(), runtime.supervisor)
                                      : std::make_unique<io::Child>(invocation);
    }
    support = std::move(started.support);
    child = std::move(started.child);
    if (runtime.belongings) runtime.supervisor->keep(child->pid(), belongings(runtime.belongings(), started.needs));
    spec.kept.clear();
  }

  supervisor::Belongings belongings(supervisor::Belongings owners, pid_t needs) {
    journal = std::make_shared<Fd>(io::memory_file(supervisor::kJournalFile));
    journal_page = io::map_new_page(*journal);
    supervisor::Files files = std::move(owners.files);
    files.merge(spec.kept);
    files.insert({{std::string(supervisor::kJournalFile), journal},
                  {kKeptConsole, borrow(console)},
                  {kKeptLane, borrow(spec.lane)}});
    // gVisor cannot open its channel again. QEMU's guest polls a closed one without rest, and a thousand such guests
    // would leave no CPU for the next daemon.
    if (spec.channel) files.emplace(kKeptChannel, borrow(spec.channel));
    if (spec.dump) files.insert({{kKeptDump, spec.dump}, {kKeptDiscard, spec.discard}});
    const VmmLabel label{folder->path(),
                         cgroup->paths(),
                         spec.memory.inode,
                         spec.memory.size,
                         spec.confinement.bounds.memory,
                         spec.from_fork_server,
                         {std::move(owners.label)}};
    return {std::string(kVmmKind), supervisor::to_label(label), needs, std::move(files)};
  }

  void remove(Millis patience) {
    if (const Fd process = patience > Millis(0) && child && !child->ended() ? io::open_process(child->pid()) : Fd()) {
      pollfd ended{process.get(), POLLIN, 0};
      poll(&ended, 1, static_cast<int>(patience.count()));
    }
    child.reset();
    support.reset();
    cgroup.reset();
    folder.reset();
    spec = {};
  }
};

VmmProcess::VmmProcess(Runtime runtime, std::string_view name, std::string folder, OnExit on_exit)
    : runtime_(std::move(runtime)),
      name_(name),
      folder_(std::move(folder)),
      on_exit_(std::move(on_exit)),
      process_(std::make_shared<Process>()),
      failure_(runtime_.loop),
      tasks_(runtime_.loop) {}

io::Task<> VmmProcess::launch_on_worker(Prepare prepare) {
  const auto inside = co_await tasks_.enter();
  // `prepare` may have the last reference to a snapshot or a fork server, whose end blocks. So only the job keeps it.
  auto job = [process = process_, folder = folder_, prepare = std::exchange(prepare, nullptr), runtime = runtime_] {
    process->launch(folder, prepare, runtime);
  };
  const io::Task<> launching = runtime_.launches.run(std::move(job));
  Status launched = co_await launching.result();
  try {
    launched.value();
    watch();
    if (std::exchange(yielding_, false)) VmmProcess::yield_cpu(true);
    on_launched();
  } catch (const std::exception& exception) {
    report_exit(exception.what());
    throw;
  }
}

void VmmProcess::take_over(SurvivingVmm survivor) {
  const auto take = [&](std::string_view name) {
    const auto found = survivor.files.find(name);
    return found != survivor.files.end() ? survivor.files.extract(found).mapped() : std::make_shared<Fd>();
  };
  Process& process = *process_;
  const VmmLabel& label = survivor.label;
  process.folder.emplace(folder_, io::OwnedFolder::Existing());
  process.cgroup = std::make_unique<jail::Cgroup>(label.cgroup);
  process.support = std::move(survivor.support);
  process.child = runtime_.supervisor->take_over(survivor.pid);
  process.console = std::move(*take(kKeptConsole));
  process.journal = take(supervisor::kJournalFile);
  process.spec = {.confinement = {.bounds = {.memory = label.memory_limit}},
                  .lane = std::move(*take(kKeptLane)),
                  .memory = {label.memory_inode, label.memory_size},
                  .dump = take(kKeptDump),
                  .discard = take(kKeptDiscard)};
  process.spec.channel = std::move(*take(kKeptChannel));
  process.spec.kept = std::move(survivor.files);
  taken_over_ = true;
  launch_ = io::Task<>::ready(kOk);
  watch();
  yielding_ = !has_family();  // the last daemon may have been ending it; a family does not yield for that
  VmmProcess::yield_cpu(false);
}

void VmmProcess::watch() {
  pid_ = process_->child->pid();
  journal_ = process_->journal;
  journal_page_ = process_->journal_page;
  console_.emplace(runtime_.loop, std::move(process_->console), [this] { read_console(); });
  exit_.emplace(runtime_.loop, process_->child->exit_fd(), [this] {
    if (!process_->child->ended()) return;
    exit_.reset();
    pid_ = 0;
    tasks_.spawn(report_end());
  });
}

io::Task<> VmmProcess::report_end() {
  const bool for_memory = ran_out_of_memory();
  const int code = co_await runtime_.teardowns.run([this] { return process_->child->wait(); });
  if (for_memory) co_return fail_for_memory();
  // Cloud Hypervisor exits with 1 when a guest resets, as one does after a panic.
  if ((code == 0 || code == 1) && last_words().find("Kernel panic") != std::string::npos)
    co_return report_exit("the guest's kernel panicked");
  report_exit(code != 0 ? cat(name_, " ", process_->child->ending()) : "the guest shut down or crashed");
}

io::Task<> VmmProcess::start() {
  co_await launch_.value();
  const io::Task<> starting = taken_over_ ? rejoin() : run();
  const Status running = co_await starting.result();
  if (!running.ok()) throw Failure(Code::sandbox_lost, with_last_words(running.error().message));
}

void VmmProcess::yield_cpu(bool yielding) {
  if (std::exchange(yielding_, yielding) == yielding || pid_ == 0) return;
  if (process_ && process_->cgroup) process_->cgroup->yield_cpu(yielding);
  io::yield_cpu(pid_, yielding, has_family());
}

Fd VmmProcess::connect() {
  if (!live()) throw Failure(Code::sandbox_lost, "the machine is not running");
  return open_channel();
}

io::Task<> VmmProcess::change_to(bool paused) {
  if (std::exchange(paused_, paused) == paused) co_return;
  const Status changed = co_await set_paused(paused).result();
  if (changed.ok()) co_return;
  throw Failure(Code::sandbox_lost, with_last_words(cat(name_, " could not ", paused ? "pause" : "resume",
                                                        " it: ", changed.error().message)));
}

io::Task<> VmmProcess::insert_workspace(io::Workers& workers, std::string image) {
  co_await workers.run([&] { link_workspace(folder_, image); });
  co_await reopen_workspace();
}

void VmmProcess::limit_cpu(uint64_t percent) {
  if (live() && process_->cgroup) process_->cgroup->set_cpu_limit(percent);
}

std::string VmmProcess::scratch_file() const { return cat(folder_, "/", store::kScratchFile); }

GuestMemory VmmProcess::guest_memory() {
  return {pid_, process_spec().memory, [pid = pid_, parent = runtime_.supervisor] {
            return parent != nullptr ? parent->open_memory(pid) : open_file(cat("/proc/", pid, "/mem"), O_RDONLY);
          }};
}

// No VMM tells which blocks it has written. But any write sets the file's time, so a time of 0 shows that there was
// none.
store::PartReader VmmProcess::read_ahead() {
  inherited_ = std::make_shared<PageAddresses>();
  const auto memory = from_fork_server() && live() ? std::optional(guest_memory()) : std::nullopt;
  return [path = cat(folder_, "/", store::kScratchFile), inherited = inherited_, memory](store::PartSink& sink) {
    if (memory) *inherited = read_inherited_memory(sink, *memory);
    const Fd disk = io::open_untrusted(path);
    const std::array<timespec, 2> never{};
    futimens(disk.get(), never.data());
    store::read_file(sink, store::kScratchFile, disk);
  };
}

io::Task<store::PartReader> VmmProcess::freeze() {
  co_await pause();
  const auto process = std::make_shared<Fd>(io::open_process(pid_));
  const store::PartReader read_devices = co_await dump();
  co_return [read_devices, process, memory = guest_memory(),
             inherited = std::exchange(inherited_, std::make_shared<PageAddresses>()),
             path = cat(folder_, "/", store::kScratchFile)](store::PartSink& sink) {
    read_devices(sink);
    const Fd disk = io::open_untrusted(path);
    if (struct stat status{}; fstat(disk.get(), &status) != 0 || status.st_mtime != 0)
      store::read_file(sink, store::kScratchFile, disk);
    read_changed_memory(sink, *process, memory, *inherited);
  };
}

VmmProcess::Started VmmProcess::give_process_away() {
  if (!live()) throw Failure(Code::sandbox_lost, "the machine is not running");
  exit_.reset();
  pid_ = 0;
  return {std::move(process_->support), std::move(process_->child)};
}

std::string VmmProcess::inside() const { return cat("/proc/", pid_, "/cwd"); }

bool VmmProcess::ran_out_of_memory() const { return process_->cgroup && process_->cgroup->ran_out_of_memory(); }

void VmmProcess::fail_for_memory() {
  report_exit(cat("it ran out of memory: it wanted more of the host's memory, and its limit is ",
                  format_size(process_spec().confinement.bounds.memory), "; raise its template's memory"));
}

VmmProcess::ProcessSpec& VmmProcess::process_spec() { return process_->spec; }

void VmmProcess::read_console() {
  std::array<char, kConsoleTail> buffer{};
  const ssize_t got = read(console_->fd(), buffer.data(), buffer.size());
  if (got == 0) console_.reset();
  if (got <= 0) return;
  console_tail_.append(buffer.data(), got);
  console_tail_.erase(0, console_tail_.size() - std::min(console_tail_.size(), kConsoleTail));
}

std::string VmmProcess::last_words() {
  for (int i = 0; i < 4 && console_; ++i) read_console();  // a pipe holds four buffers
  return essentials(console_tail_);
}

std::string VmmProcess::with_last_words(const std::string& what) {
  const std::string words = last_words();
  return words.empty() ? what : cat(what, "; its last words: ", printable(words));
}

void VmmProcess::report_exit(const std::string& what) {
  if (on_exit_) std::exchange(on_exit_, nullptr)(with_last_words(what));
}

void VmmProcess::fail(const std::string& what) {
  if (!std::exchange(failing_, true)) failure_.after(Millis(0), [this, what] { report_exit(what); });
}

io::Task<> VmmProcess::stop() {
  co_await io::RunToEnd();
  on_exit_ = nullptr;
  stopping_ = true;
  const Error stopped{Code::sandbox_lost, "the machine was stopped"};
  co_await tasks_.close(stopped);
  disconnect();
  console_.reset();
  exit_.reset();
  // Signalled here, so that a released guest does not run on while the workers are busy.
  const bool ends_itself = pid_ != 0 && end_guest();
  if (process_->child && !ends_itself) process_->child->signal(SIGKILL);
  const std::shared_ptr<Process> process = std::move(process_);
  co_await runtime_.teardowns.run([&] { process->remove(ends_itself ? kOwnEndPatience : Millis(0)); });
}

}  // namespace sandpool::vmm
