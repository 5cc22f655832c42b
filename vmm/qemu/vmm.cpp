#include "vmm/qemu/vmm.h"

#include <fcntl.h>
#include <unistd.h>

#include "core/paths.h"
#include "core/text.h"
#include "io/unix_socket.h"
#include "protocol/guest.h"
#include "vmm/qemu/fork_server.h"
#include "vmm/qemu/stream.h"

namespace sandpool::vmm::qemu {
namespace {

constexpr int kDumpSet = 1;
constexpr int kWorkspaceSet = 2;

// Guest memory is already in a file, so the migration stream leaves it out and carries the devices alone.
constexpr std::string_view kCapabilities =
    R"({"capabilities":[{"capability":"x-ignore-shared","state":true},{"capability":"events","state":true}]})";

VmmProcess::ProcessSpec with_connections(VmmProcess::ProcessSpec recipe, const io::OwnedFolder& own) {
  // With a single, tight heap, what QEMU frees after its start is used again, which saves each clone over a MiB. The
  // threads that a fork makes anew would have no restartable sequences.
  recipe.env = {"G_SLICE=always-malloc",
                "GLIBC_TUNABLES=glibc.malloc.arena_max=1:glibc.malloc.mmap_threshold=65536:"
                "glibc.malloc.top_pad=0:glibc.malloc.trim_threshold=16384:glibc.pthread.rseq=0"};
  std::tie(recipe.control, recipe.files[kQmpFd]) = io::socket_pair();
  recipe.files[kChannelFd] = io::listen_at(own / kChannelSocket, 0600);
  // Connected from the start, as it was in the snapshot, so the guest has no reconnection to handle.
  recipe.channel = io::connect_to(own / kChannelSocket);
  recipe.files[kLaneFd] = recipe.make_lane();
  return recipe;
}

// A copy needs no place in the jail, and has a name that LD_PRELOAD can hold wherever sandpool is installed.
std::string pass_library(VmmProcess::ProcessSpec& recipe, std::string_view name, int fd) {
  const Fd& copy = recipe.files[fd] = io::memory_file(name);
  write_all(copy.get(), read_text(libexec_path(name)), "QEMU's library");
  io::seal(copy);
  return io::fd_path(fd);
}

}  // namespace

QemuVmm::QemuVmm(Runtime runtime, const std::string& folder, Setup setup, Origin origin, Prepare prepare, Events events,
                 std::shared_ptr<jail::forks::Server> server)
    : VmmProcess(runtime, "QEMU", folder, std::move(events)), setup_(std::move(setup)), origin_(std::move(origin)) {
  launch([prepare = std::move(prepare), boots = !origin_, corrects = setup_.corrupts_flags(),
          server = std::move(server)](const io::OwnedFolder& own) {
    ProcessSpec recipe = with_connections(prepare(own), own);
    if (boots) io::create_sparse(own / store::kStateFile, 0);  // for `save`, as a jailed QEMU cannot make a file
    std::vector<std::string> libraries;
    if (corrects) libraries.push_back(pass_library(recipe, kFlagsLibrary, kFlagsLibraryFd));
    if (server) libraries.push_back(pass_library(recipe, kForkLibrary, kForkLibraryFd));
    if (!libraries.empty()) recipe.env.push_back("LD_PRELOAD=" + join(libraries, ":"));
    if (server) {
      recipe.root = io::duplicate(recipe.files.at(kRootFd));
      recipe.start = [server](const io::Launch& launch, const jail::Cgroup& /*it has its own*/) {
        return Started{server, server->start(launch)};
      };
    }
    return recipe;
  });
}

QemuVmm::QemuVmm(Runtime runtime, const std::string& folder, Setup setup, Origin origin, Prepare prepare, Events events,
                 Forked /*tag*/)
    : VmmProcess(runtime, "QEMU", folder, std::move(events)),
      setup_(std::move(setup)),
      origin_(std::move(origin)),
      forked_(true) {
  launch(std::move(prepare));
}

std::shared_ptr<ForkServer> QemuVmm::become_server() {
  if (io::text_or_nothing(cat("/proc/", pid(), "/maps")).find(kForkLibrary) == std::string::npos)
    throw Failure(Code::unsupported, cat("this QEMU has not loaded ", kForkLibrary));
  auto [server, process] = give_process_away();
  return std::make_shared<QemuForkServer>(
      QemuForkServer::Inheritance{setup_, origin_, recipe().confinement, recipe().memory, std::move(recipe().root),
                                  folder(), std::static_pointer_cast<jail::forks::Server>(server), std::move(process)});
}

Vmm::Gauge QemuVmm::gauge() const { return forks_gauge_ && pid() != 0 ? forks_gauge_ : Vmm::gauge(); }

// The loader goes on without a library that it cannot preload, and a static program has no loader.
void QemuVmm::confirm() {
  if (origin_ || !setup_.corrupts_flags()) return;
  if (io::text_or_nothing(cat("/proc/", pid(), "/maps")).find(kFlagsLibrary) != std::string::npos) return;
  throw Failure(Code::unsupported, cat("this QEMU has not loaded ", kFlagsLibrary,
                                       ", without which its guests crash; use Debian's build, or QEMU 8.0 or later"));
}

void QemuVmm::on_launched() {
  const auto on_event = [this](std::string_view event, std::string_view status) {
    later([this, event = std::string(event), status = std::string(status)] { on_qmp_event(event, status); });
  };
  const auto on_error = [this](const std::string& text) { later([this, text] { fail("QEMU refused: " + text); }); };
  qmp_.emplace(loop(), std::move(recipe().control), Qmp::Events{on_event, on_error}, forked_);
  if (forked_) {
    forks_gauge_ = io::gauge_of_fork(pid());
  } else {
    qmp_->execute("migrate-set-capabilities", kCapabilities);
  }
}

void QemuVmm::run() {
  if (!origin_) return report_running();
  if (forked_ && qmp_) return qmp_->execute("cont");
  const std::string source = setup_.migrates_by_path() ? "file:" + io::fd_path(kStateFd) : cat("fd:", kStateFd);
  if (qmp_) qmp_->execute("migrate-incoming", cat(R"({"uri":")", source, R"("})"));
}

void QemuVmm::on_qmp_event(std::string_view event, std::string_view status) {
  if (event == "RESUME") return report_running();
  if (event == "STOP" && save_folder_.empty() && !paused())
    return fail("QEMU halted the guest");  // as it does on an error in KVM
  if (event != "MIGRATION" || !on_saved_) return;
  if (status == "failed") return fail("QEMU could not save the machine");
  if (status != "completed") return;
  finish_saving(
      [from = folder(), to = save_folder_] {
        for (const std::string_view name : {store::kStateFile, store::kMemoryFile, store::kScratchFile})
          io::keep_file(from, to, name);
      },
      std::exchange(on_saved_, nullptr));
}

void QemuVmm::set_paused(bool paused, std::function<void(Status)> done) {
  qmp_->execute(paused ? "stop" : "cont", "{}",
                [this, done = std::move(done)](const Status& status) { later([done, status] { done(status); }); });
}

void QemuVmm::reopen_workspace(std::function<void(Status)> done) {
  try {
    qmp_->pass_file(kWorkspaceSet, io::open_untrusted(cat(folder(), "/", store::kWorkspaceFile)).get());
  } catch (const Failure& failure) {
    return done(failure.error());
  }
  qmp_->execute("blockdev-add", cat(R"({"node-name":"image","driver":"file","read-only":true,"locking":"off",)",
                                    R"("filename":")", Qmp::path_of(kWorkspaceSet), R"("})"));
  qmp_->execute("blockdev-reopen",
                cat(R"({"options":[{"node-name":")", protocol::guest::kWorkspaceSerial,
                    R"(","driver":"raw","read-only":true,"file":"image"}]})"),
                [this, done = std::move(done)](const Status& status) { later([done, status] { done(status); }); });
}

// Despite its name, this command needs no Xen.
void QemuVmm::dump(std::function<void(Result<store::PartReader>)> done) {
  try {
    if (!dump_writer_) {
      Fd writer = open_file(io::fd_path(ProcessSpec::make_output(recipe().dump, "dump").get()), O_WRONLY);
      qmp_->pass_file(kDumpSet, writer.get());
      dump_writer_ = std::move(writer);
    }
    check(ftruncate(dump_writer_.get(), lseek(dump_writer_.get(), 0, SEEK_SET)), "cannot empty a file in memory");
  } catch (const Failure& failure) {
    return done(failure.error());
  }
  const store::PartReader reader = [origin = origin_, file = recipe().dump](store::PartSink& sink) {
    store::read_bytes(sink, store::kStateFile, with_devices(*origin, read_text(io::fd_path(file->get()))));
  };
  qmp_->execute("xen-save-devices-state", cat(R"({"live":false,"filename":")", Qmp::path_of(kDumpSet), R"("})"),
                [this, reader, done = std::move(done)](const Status& status) {
                  later([=] { status.ok() ? done(reader) : done(status.error()); });
                });
}

Fd QemuVmm::open_channel() {
  return recipe().channel ? std::move(recipe().channel) : io::connect_to(cat(folder(), "/", kChannelSocket));
}

// The machine is saved while it runs, so that its clones start running without being told to.
void QemuVmm::save(const std::string& folder, std::function<void(Status)> done) {
  try {
    if (!setup_.migrates_by_path())
      qmp_->pass_fd(store::kStateFile,
                    open_file(cat(this->folder(), "/", store::kStateFile), O_WRONLY | O_NOFOLLOW).get());
  } catch (const Failure& failure) {
    return done(failure.error());
  }
  save_folder_ = folder;
  on_saved_ = std::move(done);
  qmp_->execute("migrate", cat(R"({"uri":")", setup_.migrates_by_path() ? "file:" : "fd:", store::kStateFile, R"("})"));
}

}  // namespace sandpool::vmm::qemu
