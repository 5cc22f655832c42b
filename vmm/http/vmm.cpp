#include "vmm/http/vmm.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "core/text.h"
#include "io/unix_socket.h"
#include "protocol/guest.h"
#include "vmm/clone_files.h"
#include "vmm/kernel.h"

namespace sandpool::vmm::http {
namespace {

namespace guest = protocol::guest;

VmmProcess::ProcessSpec with_own_disks(VmmProcess::ProcessSpec recipe, const io::OwnedFolder& own) {
  recipe.files[kDumpFd] = VmmProcess::ProcessSpec::make_output(recipe.dump, "dump");
  recipe.files[kDiscardFd] = VmmProcess::ProcessSpec::make_output(recipe.discard, "discard");
  pass_file(recipe, own, guest::kLaneSerial, recipe.make_lane());
  own.link(guest::kWorkspaceSerial, std::string(store::kWorkspaceFile));
  return recipe;
}

}  // namespace

const std::vector<Disk>& disks() {
  static_assert(guest::kScratchSerial == store::kScratchFile);
  static const std::vector<Disk> all{{guest::kRootSerial, true},
                                     {guest::kScratchSerial, false},
                                     {guest::kLaneSerial, false},
                                     {guest::kWorkspaceSerial, true}};
  return all;
}

// The kernel passes settings that it does not know on to the agent, as its environment.
std::string kernel_options(std::string_view more) {
  std::string options = cat(kKernelOptions, " ", more, " ", guest::kVsockVariable, "=1");
  std::string device = "vda";
  for (const Disk& disk : disks()) {
    options += cat(" ", guest::kDiskVariable, disk.name, "=", device);
    ++device.back();
  }
  return options;
}

void pass_file(VmmProcess::ProcessSpec& recipe, const io::OwnedFolder& own, std::string_view name, Fd file) {
  const int number = std::max(kDiscardFd, recipe.files.empty() ? 0 : recipe.files.rbegin()->first) + 1;
  recipe.files[number] = std::move(file);
  own.link(name, io::fd_path(number));
}

HttpVmm::HttpVmm(Runtime runtime, const std::string& folder, const Script& script, Requests boot, Prepare prepare,
                 Events events)
    : VmmProcess(runtime, script.name, folder, std::move(events)), script_(script), boot_(std::move(boot)) {
  launch([prepare = std::move(prepare)](const io::OwnedFolder& own) { return with_own_disks(prepare(own), own); });
}

void HttpVmm::on_launched() { api_.emplace(loop(), cat(inside(), "/", kApiSocket)); }

std::shared_ptr<Fd> HttpVmm::hold_inside() const {
  return std::make_shared<Fd>(open(inside().c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
}

void HttpVmm::ask(const Requests& requests, std::function<void(Status)> done) {
  api_->send(requests,
             [this, done = std::move(done)](const Status& status) { later([done, status] { done(status); }); });
}

void HttpVmm::request(const Requests& requests, io::Task done) {
  ask(requests, [this, done = std::move(done)](const Status& status) {
    status.ok() ? done() : fail(cat(script_.name, " ", status.error().message));
  });
}

void HttpVmm::set_paused(bool paused, std::function<void(Status)> done) {
  ask(paused ? script_.pause : script_.resume, [this, paused, done = std::move(done)](const Status& status) {
    if (paused && live()) {
      on_worker([discarded = recipe().discard] { std::ignore = ftruncate(discarded->get(), 0); },
                [](const Status& /*none*/) {});
    }
    done(status);
  });
}

void HttpVmm::insert_workspace(io::Workers& workers, const std::string& image, std::function<void(Status)> done) {
  if (!script_.reopen_workspace.empty()) return VmmProcess::insert_workspace(workers, image, std::move(done));
  on(
      workers, [folder = folder(), image] { fill_workspace(folder, image); }, std::move(done));
}

void HttpVmm::dump(std::function<void(Result<store::PartReader>)> done) {
  const std::shared_ptr<Fd> held = hold_inside();
  if (!*held) return done(errno_error("cannot open its VMM's folder", errno));
  const auto place = [held] { return cat(io::fd_path(held->get()), "/", kDumpFolder); };
  const auto give_reader = [read = script_.read_dump, place, file = recipe().dump, done](const Status& status) {
    done(store::PartReader(
        [=](store::PartSink& sink) { read(sink, place(), *file, status.ok() ? "" : status.error().message); }));
  };
  if (script_.dump.empty()) return give_reader(kOk);
  on_worker(
      [kept = place] {
        const std::string place = kept();
        std::filesystem::remove_all(place);
        check(mkdir(place.c_str(), 0700), "cannot make the folder", place);
        check(chmod(place.c_str(), 0777), "cannot open up", place);  // to the VMM's uid, in a folder that is private
        io::create_sparse(cat(place, "/", kCopiedMemory), 0);
      },
      [this, give_reader, done](const Status& status) {
        status.ok() ? ask(script_.dump, give_reader) : done(status.error());
      });
}

void HttpVmm::run() {
  request(boots() ? boot_ : script_.restore, [this] {
    // Cloud Hypervisor would boot a guest that has crashed again, and with no kernel it ends instead.
    if (boots()) unlink(cat(inside(), "/", kKernelFile).c_str());
    report_running();
  });
}

// Only Firecracker's release builds for musl have filters. A changed program boots its templates again.
void HttpVmm::confirm() {
  const bool jail_has_one = !recipe().confinement.jail->missing_layers().contains("seccomp");
  if (boots() && !io::has_own_filter(pid(), jail_has_one ? 1 : 0))
    throw Failure(Code::unsupported,
                  cat("this build of ", script_.name, " has no seccomp filter; use one of its makers' releases"));
}

// The VMM answers with a line, which the link skips as it does all that precedes a welcome. If nothing listens in the
// guest yet, the VMM closes the connection.
Fd HttpVmm::open_channel() {
  Fd socket = io::connect_to(cat(inside(), "/", kVsockSocket));
  const std::string line = cat("CONNECT ", guest::kVsockPort, "\n");
  check(send(socket.get(), line.data(), line.size(), MSG_DONTWAIT | MSG_NOSIGNAL), "cannot reach the guest");
  return socket;
}

void HttpVmm::save(const std::string& folder, std::function<void(Status)> done) {
  request(script_.save, [this, folder, done = std::move(done)] {
    finish_saving(
        [keep = script_.keep, made = hold_inside(), from = this->folder(), to = folder] {
          keep(io::fd_path(made->get()), to);
          for (const std::string_view name : {store::kMemoryFile, store::kScratchFile}) io::keep_file(from, to, name);
        },
        done);
  });
}

}  // namespace sandpool::vmm::http
