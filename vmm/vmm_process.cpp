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
  ProcessSpec recipe;
  Fd console;

  void launch(const std::string& path, const Prepare& prepare) {
    recipe = prepare(folder.emplace(path));
    Pipe output = make_pipe();
    console = std::move(output.read);
    set_nonblocking(console.get());
    io::Launch spec{.argv = recipe.argv,
                    .env = recipe.env,
                    .folder = path,
                    .fds = {-1, output.write.get(), output.write.get()},
                    .own_session = false};
    const std::map<int, Fd> files = std::exchange(recipe.files, {});
    for (const auto& [number, file] : files) {
      spec.fds.resize(std::max<size_t>(spec.fds.size(), number + 1), -1);
      spec.fds[number] = file.get();
    }
    const auto& [jail, rules, bounds] = recipe.confinement;
    if (jail != nullptr) cgroup = jail->make_cgroup(bounds);
    if (recipe.start) {
      Started started = std::exchange(recipe.start, nullptr)(spec, *cgroup);
      support = std::move(started.support);
      child = std::move(started.child);
      return;
    }
    child = jail != nullptr ? jail->start(spec, rules.get(), bounds, cgroup.get()) : std::make_unique<io::Child>(spec);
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
    recipe = {};
  }
};

VmmProcess::VmmProcess(Runtime runtime, std::string_view name, std::string folder, Events events)
    : runtime_(runtime),
      name_(name),
      folder_(std::move(folder)),
      events_(std::move(events)),
      process_(std::make_shared<Process>()) {}

void VmmProcess::launch(Prepare prepare) {
  launching_ = true;
  runtime_.launches.run(
      [process = process_, folder = folder_, prepare = std::move(prepare)] { process->launch(folder, prepare); },
      lifetime_.guard([this](const Status& status) { take_over(status); }));
}

void VmmProcess::take_over(const Status& status) {
  launching_ = false;
  if (stopping_) return tear_down();
  if (!status.ok()) return fail(status.error().message);

  pid_ = process_->child->pid();
  if (std::exchange(yielding_, false)) VmmProcess::yield_cpu(true);
  attempt(&VmmProcess::watch);
}

void VmmProcess::attempt(void (VmmProcess::*step)()) {
  try {
    (this->*step)();
  } catch (const std::exception& exception) {
    later([this, what = std::string(exception.what())] { fail(what); });
  }
}

void VmmProcess::watch() {
  console_.emplace(runtime_.loop, std::move(process_->console), [this] { read_console(); });
  exit_.emplace(runtime_.loop, process_->child->exit_fd(), [this] {
    if (!process_->child->ended()) return;
    exit_.reset();
    pid_ = 0;
    const bool clean = process_->child->wait() == 0;
    if (ran_out_of_memory()) return fail_for_memory();
    fail(clean ? "the guest shut down or crashed" : cat(name_, " ", process_->child->ending()));
  });
  on_launched();
  if (started_) run();
}

void VmmProcess::start() {
  started_ = true;
  if (live()) attempt(&VmmProcess::run);
}

void VmmProcess::yield_cpu(bool yielding) {
  if (std::exchange(yielding_, yielding) == yielding || pid_ == 0) return;
  if (process_ && process_->cgroup) process_->cgroup->yield_cpu(yielding);
  io::yield_cpu(pid_, yielding, has_family());
}

void VmmProcess::connect(std::function<void(Result<Fd>)> done) {
  Result<Fd> socket = Error{Code::sandbox_lost, "the machine is not running"};
  try {
    if (live()) socket = open_channel();
  } catch (const Failure& failure) {
    socket = failure.error();
  }
  done(std::move(socket));
}

void VmmProcess::change_to(bool paused, io::Task done) {
  if (!live()) return;
  if (std::exchange(paused_, paused) == paused) return done();
  set_paused(paused, [this, done = std::move(done)](const Status& status) {
    status.ok() ? done()
                : fail(cat(name_, " could not ", paused_ ? "pause" : "resume", " it: ", status.error().message));
  });
}

void VmmProcess::insert_workspace(io::Workers& workers, const std::string& image, std::function<void(Status)> done) {
  on(
      workers, [folder = folder_, image] { link_workspace(folder, image); },
      [this, done = std::move(done)](const Status& linked) {
        if (!linked.ok()) return done(linked);
        if (live()) reopen_workspace(done);
      });
}

// No VMM tells which blocks it has written. But any write sets the file's time, so a time of 0 shows that there was
// none.
store::PartReader VmmProcess::read_ahead() {
  inherited_ = std::make_shared<PageAddresses>();
  const auto memory = is_fork() && live() ? std::optional(recipe().memory) : std::nullopt;
  return [path = cat(folder_, "/", store::kScratchFile), inherited = inherited_, pid = pid_,
          memory](store::PartSink& sink) {
    if (memory) *inherited = read_inherited_memory(sink, pid, *memory);
    const Fd disk = io::open_untrusted(path);
    const std::array<timespec, 2> never{};
    futimens(disk.get(), never.data());
    store::read_file(sink, store::kScratchFile, disk);
  };
}

void VmmProcess::freeze(std::function<void(Result<store::PartReader>)> done) {
  pause([this, done = std::move(done)] {
    dump([done, process = std::make_shared<Fd>(io::open_process(pid_)), pid = pid_, memory = recipe().memory,
          inherited = std::exchange(inherited_, std::make_shared<PageAddresses>()),
          path = cat(folder_, "/", store::kScratchFile)](Result<store::PartReader> devices) {
      if (!devices.ok()) return done(devices);
      done(store::PartReader([=, read_devices = devices.value()](store::PartSink& sink) {
        read_devices(sink);
        const Fd disk = io::open_untrusted(path);
        if (struct stat status{}; fstat(disk.get(), &status) != 0 || status.st_mtime != 0)
          store::read_file(sink, store::kScratchFile, disk);
        read_changed_memory(sink, *process, pid, memory, *inherited);
      }));
    });
  });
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
  fail(cat("it wanted more of the host's memory, and its limit is ", format_size(recipe().confinement.bounds.memory),
           "; raise its template's memory"));
}

VmmProcess::ProcessSpec& VmmProcess::recipe() { return process_->recipe; }

void VmmProcess::later(io::Task task) {
  runtime_.loop.post(lifetime_.guard([this, task = std::move(task)] {
    if (!stopping_) task();
  }));
}

void VmmProcess::report_running() {
  later([this] {
    if (events_.on_running) std::exchange(events_.on_running, nullptr)();
  });
}

void VmmProcess::finish_saving(io::Task job, std::function<void(Status)> done) {
  exit_.reset();
  on_worker(std::move(job), std::move(done));
}

void VmmProcess::on(io::Workers& workers, io::Task job, std::function<void(Status)> done) {
  workers.run(std::move(job), lifetime_.guard([this, done = std::move(done)](const Status& status) {
    if (!stopping_) done(status);
  }));
}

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

void VmmProcess::fail(const std::string& what) {
  if (!events_.on_exit) return;
  const std::string words = last_words();
  std::exchange(events_, {}).on_exit(words.empty() ? what : cat(what, "; its last words: ", printable(words)));
}

void VmmProcess::stop(io::Task done) {
  events_ = {};
  stopping_ = true;
  on_stopped_ = std::move(done);
  if (!launching_) tear_down();
}

void VmmProcess::tear_down() {
  disconnect();
  console_.reset();
  exit_.reset();
  // Signalled here, so that a released guest does not run on while the workers are busy.
  const bool ends_itself = pid_ != 0 && end_guest();
  if (process_->child && !ends_itself) process_->child->signal(SIGKILL);
  runtime_.teardowns.run(
      [process = std::move(process_), ends_itself] { process->remove(ends_itself ? kOwnEndPatience : Millis(0)); },
      lifetime_.guard([this](const Status& /*cannot fail*/) { std::exchange(on_stopped_, nullptr)(); }));
}

}  // namespace sandpool::vmm
