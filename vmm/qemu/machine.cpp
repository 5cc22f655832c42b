#include "vmm/qemu/machine.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cstdio>

#include "core/text.h"
#include "io/process.h"
#include "io/unix_socket.h"
#include "protocol/guest.h"
#include "vmm/qemu/arguments.h"

namespace sandpool::vmm::qemu {
namespace {

constexpr size_t kConsoleTail = 16 * kKiB;
constexpr size_t kLastWords = 1 * kKiB;
constexpr std::string_view kChannelSocket = "channel";

// Guest memory is already in a file, so the migration stream leaves it out and carries the devices alone.
constexpr std::string_view kCapabilities =
    R"({"capabilities":[{"capability":"x-ignore-shared","state":true},{"capability":"events","state":true}]})";

// With a single heap, what QEMU frees after its start is used again, which saves each clone a MiB.
const std::vector<std::string> kEnvironment{
    "G_SLICE=always-malloc", "GLIBC_TUNABLES=glibc.malloc.arena_max=1:glibc.malloc.mmap_threshold=65536"};

/// Leaves out the hub's warning, which QEMU always gives, and the registers and call trace that follow a crash.
std::string essentials(std::string_view console) {
  std::vector<std::string_view> lines;
  for (const std::string_view line : split(console, '\n')) {
    if (!trim(line).empty() && line.find("warning: hub 0") == std::string_view::npos) lines.push_back(trim(line));
    if (line.find("Kernel panic") != std::string_view::npos || line.starts_with("KVM internal error")) break;
  }
  const std::string text = join(lines, " | ");
  return text.substr(text.size() - std::min(text.size(), kLastWords));
}

}  // namespace

struct QemuMachine::Process {
  std::optional<OwnedFolder> folder;
  std::optional<io::Child> child;  // after the folder, so that it ends first
  Fd qmp;
  Fd channel;
  Fd console;
  Fd lane;

  void launch(const std::string& path, const Prepare& prepare) {
    folder.emplace(path);
    const Recipe recipe = prepare(*folder);
    auto [ours, theirs] = io::socket_pair();
    qmp = std::move(ours);
    const Fd listener = io::listen_at(*folder / kChannelSocket, 0600);
    // Connected from the start, as it was in the snapshot, so the guest has no reconnection to handle.
    channel = io::connect_to(*folder / kChannelSocket);
    Pipe output = make_pipe();
    console = std::move(output.read);
    set_nonblocking(console.get());

    lane = fixed_size_memory("sandpool-lane", protocol::guest::kLaneSize);

    io::Launch spec{.argv = recipe.argv,
                    .env = kEnvironment,
                    .folder = path,
                    .fds = {-1, output.write.get(), output.write.get(), theirs.get(), listener.get(), lane.get()},
                    .own_session = false};
    static_assert(kQmpFd == 3 && kChannelFd == 4 && kLaneFd == 5 && kMemoryFd == 6);
    for (const Fd& file : recipe.files) spec.fds.push_back(file.get());
    child.emplace(spec);
  }
};

QemuMachine::QemuMachine(Runtime runtime, const std::string& folder, Origin origin, Prepare prepare, Events events)
    : runtime_(runtime), origin_(origin), events_(std::move(events)), process_(std::make_shared<Process>()) {
  runtime_.workers.run([process = process_, folder, prepare = std::move(prepare)] { process->launch(folder, prepare); },
                       lifetime_.guard([this](const Status& status) { on_launched(status); }));
}

void QemuMachine::on_launched(const Status& status) {
  launched_ = true;
  if (on_stopped_) return tear_down();
  if (!status.ok()) return fail(status.error().message);
  pid_ = process_->child->pid();
  if (yielding_) io::yield_cpu(pid_, true);
  try {
    watch();
  } catch (const std::exception& exception) {
    return fail(exception.what());
  }
  qmp_->execute("migrate-set-capabilities", kCapabilities);
  if (started_) run();
}

void QemuMachine::start() {
  started_ = true;
  if (qmp_) run();
}

void QemuMachine::yield_cpu(bool yielding) {
  if (std::exchange(yielding_, yielding) != yielding && pid_ != 0) io::yield_cpu(pid_, yielding);
}

Fd QemuMachine::take_lane() { return std::move(process_->lane); }

void QemuMachine::run() {
  if (origin_ == Origin::snapshot) return qmp_->execute("migrate-incoming", cat(R"({"uri":"fd:)", kStateFd, R"("})"));
  runtime_.loop.post(lifetime_.guard([this] { on_qmp_event("RESUME", ""); }));
}

void QemuMachine::watch() {
  console_.emplace(runtime_.loop, std::move(process_->console), [this] { read_console(); });
  exit_.emplace(runtime_.loop, process_->child->exit_fd(), [this] {
    if (!process_->child->ended()) return;
    exit_.reset();
    pid_ = 0;
    const bool clean = process_->child->wait() == 0;
    fail(clean ? "the guest shut down or crashed" : "QEMU " + process_->child->ending());
  });
  const auto later = [this](io::Task task) { runtime_.loop.post(lifetime_.guard(std::move(task))); };
  qmp_.emplace(runtime_.loop, std::move(process_->qmp),
               Qmp::Events{.on_event =
                               [this, later](std::string_view event, std::string_view status) {
                                 later([this, event = std::string(event), status = std::string(status)] {
                                   on_qmp_event(event, status);
                                 });
                               },
                           .on_error =
                               [this, later](const std::string& text) {
                                 later([this, text] { fail("QEMU refused: " + text); });
                               }});
}

void QemuMachine::on_qmp_event(std::string_view event, std::string_view status) {
  if (event == "RESUME" && events_.on_running) return std::exchange(events_.on_running, nullptr)();
  if (event == "STOP" && save_folder_.empty()) return fail("QEMU halted the guest");  // as it does on an error in KVM
  if (event != "MIGRATION" || !on_saved_) return;
  if (status == "failed") return fail("QEMU could not save the machine");
  if (status == "completed") finish_saving();
}

void QemuMachine::connect(std::function<void(Result<Fd>)> done) {
  Result<Fd> socket = Error{Code::sandbox_lost, "the machine is not running"};
  try {
    if (qmp_)
      socket = process_->channel ? std::move(process_->channel) : io::connect_to(*process_->folder / kChannelSocket);
  } catch (const Failure& failure) {
    socket = failure.error();
  }
  done(std::move(socket));
}

// The machine is saved while it runs, so that its clones start running without being told to.
void QemuMachine::save(const std::string& folder, std::function<void(Status)> done) {
  try {
    qmp_->pass_fd("state", open_file(cat(folder, "/", kStateFile), O_WRONLY | O_CREAT | O_EXCL).get());
  } catch (const Failure& failure) {
    return done(failure.error());
  }
  save_folder_ = folder;
  on_saved_ = std::move(done);
  qmp_->execute("migrate", R"({"uri":"fd:state"})");
}

void QemuMachine::finish_saving() {
  runtime_.workers.run(
      [from = process_->folder->path(), to = save_folder_] {
        for (const std::string_view name : {kMemoryFile, kScratchFile}) {
          const std::string path = cat(to, "/", name);
          check(rename(cat(from, "/", name).c_str(), path.c_str()), "cannot keep", path);
          punch_zeros(path);
        }
      },
      lifetime_.guard(std::exchange(on_saved_, nullptr)));
}

void QemuMachine::read_console() {
  std::array<char, kConsoleTail> buffer{};
  const ssize_t got = read(console_->fd(), buffer.data(), buffer.size());
  if (got == 0) console_.reset();
  if (got <= 0) return;
  console_tail_.append(buffer.data(), got);
  console_tail_.erase(0, console_tail_.size() - std::min(console_tail_.size(), kConsoleTail));
}

std::string QemuMachine::last_words() {
  for (int i = 0; i < 4 && console_; ++i) read_console();  // a pipe holds four buffers
  return essentials(console_tail_);
}

void QemuMachine::fail(const std::string& what) {
  if (!events_.on_exit) return;
  const std::string words = last_words();
  std::exchange(events_, {}).on_exit(words.empty() ? what : cat(what, "; its last words: ", printable(words)));
}

int QemuMachine::pid() const { return pid_; }

void QemuMachine::stop(io::Task done) {
  events_ = {};
  on_saved_ = nullptr;
  on_stopped_ = std::move(done);
  if (launched_) tear_down();
}

void QemuMachine::tear_down() {
  qmp_.reset();
  console_.reset();
  exit_.reset();
  // Signalled here, so that a released guest does not run on while the workers are busy.
  if (process_->child) process_->child->signal(SIGKILL);
  runtime_.workers.run(
      [process = std::move(process_)] {
        process->child.reset();
        process->folder.reset();
      },
      lifetime_.guard([this](const Status& /*cannot fail*/) { std::exchange(on_stopped_, nullptr)(); }));
}

}  // namespace sandpool::vmm::qemu
