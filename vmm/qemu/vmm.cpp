#include "vmm/qemu/vmm.h"

#include <fcntl.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "core/paths.h"
#include "core/text.h"
#include "io/unix_socket.h"
#include "protocol/guest.h"
#include "vmm/qemu/fork_server.h"
#include "vmm/qemu/stream.h"

namespace sandpool::vmm::qemu {
namespace {

using nlohmann::json;

constexpr int kDumpSet = 1;
constexpr int kWorkspaceSet = 2;
constexpr int kFirstVolumeSet = 3;
constexpr const char* kKeptControl = "control";
constexpr const char* kKeptDevices = "devices";

VmmProcess::ProcessSpec with_kept_files(VmmProcess::ProcessSpec spec, const QemuVmm::DeviceState& devices) {
  spec.kept = {{kKeptControl, std::make_shared<Fd>(io::duplicate(spec.control))}, {kKeptDevices, devices}};
  return spec;
}

VmmProcess::ProcessSpec with_connections(VmmProcess::ProcessSpec spec, const io::OwnedFolder& own) {
  // With a single, tight heap, what QEMU frees after its start is used again, which saves each clone over a MiB. The
  // threads that a fork makes anew would have no restartable sequences.
  spec.env = {"G_SLICE=always-malloc",
              "GLIBC_TUNABLES=glibc.malloc.arena_max=1:glibc.malloc.mmap_threshold=65536:"
              "glibc.malloc.top_pad=0:glibc.malloc.trim_threshold=16384:glibc.pthread.rseq=0"};
  std::tie(spec.control, spec.files[kQmpFd]) = io::socket_pair();
  spec.files[kChannelFd] = io::listen_at(own / kChannelSocket, 0600);
  // Connected from the start, as it was in the snapshot, so the guest has no reconnection to handle.
  spec.channel = io::connect_to(own / kChannelSocket);
  spec.files[kLaneFd] = spec.make_lane();
  return spec;
}

// A copy needs no place in the jail, and has a name that LD_PRELOAD can hold wherever sandpool is installed.
std::string pass_library(VmmProcess::ProcessSpec& spec, std::string_view name, int fd) {
  const Fd& copy = spec.files[fd] = io::memory_file(name);
  write_all(copy.get(), read_text(libexec_path(name)), "QEMU's library");
  io::seal(copy);
  return io::fd_path(fd);
}

}  // namespace

QemuVmm::QemuVmm(Runtime runtime, const std::string& folder, Setup setup, DeviceState devices, Prepare prepare,
                 OnExit on_exit, std::shared_ptr<jail::forks::Server> server)
    : VmmProcess(std::move(runtime), "QEMU", folder, std::move(on_exit)),
      setup_(std::move(setup)),
      devices_(std::move(devices)) {
  launch([prepare = std::move(prepare), devices = devices_, corrects = setup_.corrupts_flags(),
          server = std::move(server)](const io::OwnedFolder& own) {
    ProcessSpec spec = with_kept_files(with_connections(prepare(own), own), devices);
    if (!devices) io::create_sparse(own / store::kStateFile, 0);  // for `save`, as a jailed QEMU cannot make a file
    std::vector<std::string> libraries;
    if (corrects) libraries.push_back(pass_library(spec, kFlagsLibrary, kFlagsLibraryFd));
    if (server) libraries.push_back(pass_library(spec, kForkLibrary, kForkLibraryFd));
    if (!libraries.empty()) spec.env.push_back("LD_PRELOAD=" + join(libraries, ":"));
    if (server) {
      spec.root = io::duplicate(spec.files.at(kRootFd));
      spec.start = [server](const io::Invocation& invocation, const jail::Cgroup& /*it has its own*/) {
        return Started{server, server->start(invocation)};
      };
    }
    return spec;
  });
}

QemuVmm::QemuVmm(Runtime runtime, const std::string& folder, Setup setup, DeviceState devices, Prepare prepare,
                 OnExit on_exit, Forked /*tag*/)
    : VmmProcess(std::move(runtime), "QEMU", folder, std::move(on_exit)),
      setup_(std::move(setup)),
      devices_(std::move(devices)),
      forked_(true) {
  launch([prepare = std::move(prepare), devices = devices_](const io::OwnedFolder& own) {
    return with_kept_files(prepare(own), devices);
  });
}

QemuVmm::QemuVmm(Runtime runtime, Setup setup, SurvivingVmm survivor, OnExit on_exit)
    : VmmProcess(std::move(runtime), "QEMU", survivor.label.folder, std::move(on_exit)),
      setup_(std::move(setup)),
      devices_(survivor.files.at(kKeptDevices)),
      forked_(survivor.label.from_fork_server) {
  take_over(std::move(survivor));
  if (forked_) forks_gauge_ = io::gauge_of_fork(pid());
}

// A set of descriptors from an earlier daemon's dump would stay for good. There may be none.
io::Task<> QemuVmm::rejoin() {
  open_qmp(std::move(*std::exchange(process_spec().kept, {}).at(kKeptControl)), Qmp::Start::in_the_middle);
  co_await qmp_->call("cont", {});
  const json set{{"fdset-id", kDumpSet}};
  co_await qmp_->call("remove-fd", set).result();
}

std::shared_ptr<ForkServer> QemuVmm::become_server() {
  if (io::text_or_nothing(cat("/proc/", pid(), "/maps")).find(kForkLibrary) == std::string::npos)
    throw Failure(Code::unsupported, cat("this QEMU has not loaded ", kForkLibrary));
  Started given = give_process_away();
  return std::make_shared<QemuForkServer>(QemuForkServer::Inheritance{
      setup_, devices_, process_spec().confinement, process_spec().memory, std::move(process_spec().root), folder(),
      std::static_pointer_cast<jail::forks::Server>(given.support), std::move(given.child)});
}

Vmm::Gauge QemuVmm::gauge() const { return forks_gauge_ && pid() != 0 ? forks_gauge_ : Vmm::gauge(); }

// The loader goes on without a library that it cannot preload, and a static program has no loader.
void QemuVmm::confirm() {
  if (devices_ || !setup_.corrupts_flags()) return;
  if (io::text_or_nothing(cat("/proc/", pid(), "/maps")).find(kFlagsLibrary) != std::string::npos) return;
  throw Failure(Code::unsupported, cat("this QEMU has not loaded ", kFlagsLibrary,
                                       ", without which its guests crash; use Debian's build, or QEMU 8.0 or later"));
}

void QemuVmm::open_qmp(Fd socket, Qmp::Start start) {
  const auto on_event = [this](std::string_view event, std::string_view status) { on_qmp_event(event, status); };
  const auto on_error = [this](const std::string& text) { fail("QEMU refused: " + text); };
  qmp_.emplace(loop(), std::move(socket), Qmp::Events{on_event, on_error}, start);
}

void QemuVmm::on_launched() {
  open_qmp(std::move(process_spec().control), forked_ ? Qmp::Start::negotiated : Qmp::Start::fresh);
  if (forked_) return void(forks_gauge_ = io::gauge_of_fork(pid()));
  // Guest memory is already in a file, so the migration stream leaves it out and carries the devices alone.
  const auto turn_on = [](const char* name) { return json{{"capability", name}, {"state", true}}; };
  qmp_->send("migrate-set-capabilities",
             {{"capabilities", json::array({turn_on("x-ignore-shared"), turn_on("events")})}});
}

io::Task<> QemuVmm::run() {
  if (!devices_) return io::Task<>::ready(kOk);
  const std::string source = setup_.migrates_by_path() ? "file:" + io::fd_path(kStateFd) : cat("fd:", kStateFd);
  forked_ ? qmp_->send("cont", {}) : qmp_->send("migrate-incoming", {{"uri", source}});
  return running_.task();
}

void QemuVmm::on_qmp_event(std::string_view event, std::string_view status) {
  if (event == "RESUME") running_.set(kOk);
  if (event == "STOP" && !migrated_ && !paused()) fail("QEMU halted the guest");  // as it does on an error in KVM
  if (event != "MIGRATION" || !migrated_) return;
  if (status == "failed") fail("QEMU could not save the machine");
  if (status == "completed") migrated_->set(kOk);
}

io::Task<> QemuVmm::set_paused(bool paused) { return qmp_->call(paused ? "stop" : "cont", {}); }

io::Task<> QemuVmm::swap_file(int set, std::string_view disk, const Fd& file, bool writable) {
  const std::string node = cat(disk, "-image");
  const char* discard = writable ? "unmap" : "ignore";
  qmp_->pass_file(set, file.get());
  qmp_->send("blockdev-add", {{"node-name", node},
                              {"driver", "file"},
                              {"read-only", !writable},
                              {"discard", discard},
                              {"locking", "off"},
                              {"filename", Qmp::path_of(set)}});
  const json options{
      {"node-name", disk}, {"driver", "raw"}, {"read-only", !writable}, {"discard", discard}, {"file", node}};
  return qmp_->call("blockdev-reopen", {{"options", json::array({options})}});
}

io::Task<> QemuVmm::reopen_workspace() {
  return swap_file(kWorkspaceSet, protocol::guest::kWorkspaceSerial,
                   io::open_untrusted(cat(folder(), "/", store::kWorkspaceFile)), false);
}

// A reader cannot open the file again for writing, as its mode allows nobody that.
io::Task<> QemuVmm::insert_volume(io::Workers& /*workers*/, VolumeFile volume) {
  const bool writable = volume.disk.writable;
  return swap_file(kFirstVolumeSet + volumes_++, volume.disk.name,
                   open_file(volume.image, writable ? O_RDWR : O_RDONLY), writable);
}

// Despite its name, this command needs no Xen.
io::Task<store::PartReader> QemuVmm::dump() {
  if (!dump_writer_) {
    Fd writer = open_file(io::fd_path(ProcessSpec::make_output(process_spec().dump, "dump").get()), O_WRONLY);
    qmp_->pass_file(kDumpSet, writer.get());
    dump_writer_ = std::move(writer);
  }
  check(ftruncate(dump_writer_.get(), lseek(dump_writer_.get(), 0, SEEK_SET)), "cannot empty a file in memory");
  const json arguments{{"live", false}, {"filename", Qmp::path_of(kDumpSet)}};
  co_await qmp_->call("xen-save-devices-state", arguments);
  co_return [devices = devices_, file = process_spec().dump](store::PartSink& sink) {
    store::read_bytes(sink, store::kStateFile,
                      with_devices(read_text(io::fd_path(devices->get())), read_text(io::fd_path(file->get()))));
  };
}

Fd QemuVmm::open_channel() {
  return process_spec().channel ? std::move(process_spec().channel)
                                : io::connect_to(cat(folder(), "/", kChannelSocket));
}

// The machine is saved while it runs, so that its clones start running without being told to.
io::Task<> QemuVmm::save(std::string folder) {
  const std::string state = cat(this->folder(), "/", store::kStateFile);
  if (!setup_.migrates_by_path()) qmp_->pass_fd(store::kStateFile, open_file(state, O_WRONLY | O_NOFOLLOW).get());
  qmp_->send("migrate", {{"uri", cat(setup_.migrates_by_path() ? "file:" : "fd:", store::kStateFile)}});
  co_await migrated_.emplace(loop()).task();
  allow_exit();
  co_await save_workers().run([&] {
    for (const std::string_view name : {store::kStateFile, store::kMemoryFile, store::kScratchFile})
      io::keep_file(this->folder(), folder, name);
  });
}

}  // namespace sandpool::vmm::qemu
