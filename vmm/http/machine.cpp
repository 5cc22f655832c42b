#include "vmm/http/machine.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/text.h"
#include "io/unix_socket.h"
#include "protocol/guest.h"
#include "vmm/kernel.h"

namespace sandpool::vmm::http {
namespace {

namespace guest = protocol::guest;

constexpr std::string_view kWorkspace = "workspace";

ProcessMachine::Recipe with_own_disks(ProcessMachine::Recipe recipe, const OwnedFolder& own) {
  recipe.lane = fixed_size_memory("sandpool-lane", guest::kLaneSize);
  pass_file(recipe, own, guest::kLaneSerial, duplicate(recipe.lane));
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
  const int number = STDERR_FILENO + 1 + static_cast<int>(recipe.files.size());
  recipe.files[number] = std::move(file);
  own.link(name, fd_path(number));
}

void add_boot_files(ProcessMachine::Recipe& recipe, const OwnedFolder& own, const Blueprint& blueprint) {
  format_scratch(own / kScratchFile, blueprint.disk);
  pass_file(recipe, own, guest::kRootSerial, open_file(blueprint.root, O_RDONLY));
  pass_file(recipe, own, kKernelFile, open_file(blueprint.kernel, O_RDONLY));
  pass_file(recipe, own, kInitramfsFile, open_file(blueprint.initramfs, O_RDONLY));
}

CloneFiles::CloneFiles(const Blueprint& blueprint, const std::string& folder)
    : memory_(sealed_copy(cat(folder, "/", kMemoryFile))),
      root_(open_file(blueprint.root, O_RDONLY)),
      scratch_(cat(folder, "/", kScratchFile)) {}

void CloneFiles::add_to(ProcessMachine::Recipe& recipe, const OwnedFolder& own) const {
  scratch_.clone_to(own / kScratchFile);
  pass_file(recipe, own, guest::kRootSerial, reopen(root_));
  pass_file(recipe, own, kMemoryFile, reopen(memory_));
}

HttpMachine::HttpMachine(Runtime runtime, const std::string& folder, Script script, Prepare prepare, Events events)
    : ProcessMachine(runtime, script.name, folder, std::move(events)),
      script_(std::move(script)),
      api_(std::in_place, runtime.loop, cat(folder, "/", kApiSocket)) {
  launch([prepare = std::move(prepare)](const OwnedFolder& own) { return with_own_disks(prepare(own), own); });
}

void HttpMachine::request(const Requests& requests, io::Task done) {
  api_->send(requests, [this, done = std::move(done)](const Status& status) {
    later([this, done, status] { status.ok() ? done() : fail(cat(script_.name, " ", status.error().message)); });
  });
}

void HttpMachine::run() {
  request(script_.start, [this] {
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
