#include "vmm/http/machine.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "core/text.h"
#include "io/unix_socket.h"
#include "protocol/guest.h"
#include "vmm/kernel.h"

namespace sandpool::vmm::http {
namespace {

namespace guest = protocol::guest;

constexpr std::string_view kWorkspace = "workspace";

ProcessMachine::Recipe with_own_disks(ProcessMachine::Recipe recipe, const OwnedFolder& own) {
  recipe.files[kDumpFd] = memory_file("dump");
  recipe.files[kDiscardFd] = memory_file("discard");
  pass_file(recipe, own, guest::kLaneSerial, recipe.make_lane());
  create_sparse(own / kWorkspace, 4 * kKiB);
  return recipe;
}

}  // namespace

const std::vector<Disk>& disks() {
  static_assert(guest::kScratchSerial == kScratchFile);
  static const std::vector<Disk> all{
      {guest::kRootSerial, true}, {guest::kScratchSerial, false}, {guest::kLaneSerial, false}, {kWorkspace, true}};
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

void pass_file(ProcessMachine::Recipe& recipe, const OwnedFolder& own, std::string_view name, Fd file) {
  const int number = std::max(kDiscardFd, recipe.files.empty() ? 0 : recipe.files.rbegin()->first) + 1;
  recipe.files[number] = std::move(file);
  own.link(name, fd_path(number));
}

HttpMachine::HttpMachine(Runtime runtime, const std::string& folder, const Script& script, Requests boot,
                         Prepare prepare, Events events)
    : ProcessMachine(runtime, script.name, folder, std::move(events)),
      script_(script),
      boot_(std::move(boot)),
      api_(std::in_place, runtime.loop, cat(folder, "/", kApiSocket)) {
  launch([prepare = std::move(prepare)](const OwnedFolder& own) { return with_own_disks(prepare(own), own); });
}

void HttpMachine::ask(const Requests& requests, std::function<void(Status)> done) {
  api_->send(requests,
             [this, done = std::move(done)](const Status& status) { later([done, status] { done(status); }); });
}

void HttpMachine::request(const Requests& requests, io::Task done) {
  ask(requests, [this, done = std::move(done)](const Status& status) {
    status.ok() ? done() : fail(cat(script_.name, " ", status.error().message));
  });
}

void HttpMachine::set_paused(bool paused, std::function<void(Status)> done) {
  ask(paused ? script_.pause : script_.resume, [this, paused, done = std::move(done)](const Status& status) {
    if (paused && live()) {
      const auto discarded = std::make_shared<Fd>(open(path_of(kDiscardFd).c_str(), O_PATH | O_CLOEXEC));
      on_worker([discarded] { std::ignore = truncate(fd_path(discarded->get()).c_str(), 0); },
                [](const Status& /*none*/) {});
    }
    done(status);
  });
}

void HttpMachine::dump(std::function<void(Result<Reader>)> done) {
  const std::string place = cat(folder(), "/", kDumpFolder);
  const auto give_reader = [read = script_.read_dump, place, file = path_of(kDumpFd), done](const Status& status) {
    done(Reader([=](PartSink& sink) { read(sink, place, file, status.ok() ? "" : status.error().message); }));
  };
  if (script_.dump.empty()) return give_reader(kOk);
  on_worker(
      [place] {
        std::filesystem::remove_all(place);
        check(mkdir(place.c_str(), 0700), "cannot make the folder", place);
        create_sparse(cat(place, "/", kCopiedMemory), 0);
      },
      [this, give_reader, done](const Status& status) {
        status.ok() ? ask(script_.dump, give_reader) : done(status.error());
      });
}

void HttpMachine::run() {
  request(boots() ? boot_ : script_.restore, [this] {
    // Cloud Hypervisor would boot a guest that has crashed again, and with no kernel it ends instead.
    if (boots()) unlink(cat(folder(), "/", kKernelFile).c_str());
    report_running();
  });
}

// Only Firecracker's release builds for musl have filters. A changed program boots its templates again.
void HttpMachine::confirm() {
  if (boots() && !io::has_own_filter(pid()))
    throw Failure(Code::unsupported,
                  cat("this build of ", script_.name, " has no seccomp filter; use one of its makers' releases"));
}

// The VMM answers with a line, which the link skips as it does all that precedes a welcome. If nothing listens in the
// guest yet, the VMM closes the connection.
Fd HttpMachine::open_channel() {
  Fd socket = io::connect_to(cat(folder(), "/", kVsockSocket));
  const std::string line = cat("CONNECT ", guest::kVsockPort, "\n");
  check(send(socket.get(), line.data(), line.size(), MSG_DONTWAIT | MSG_NOSIGNAL), "cannot reach the guest");
  return socket;
}

void HttpMachine::save(const std::string& folder, std::function<void(Status)> done) {
  request(script_.save, [this, folder, done = std::move(done)] {
    finish_saving([keep = script_.keep, from = this->folder(), to = folder] { keep(from, to); }, done);
  });
}

}  // namespace sandpool::vmm::http
