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

VmmProcess::ProcessSpec with_own_disks(VmmProcess::ProcessSpec process, const io::OwnedFolder& own) {
  process.files[kDumpFd] = VmmProcess::ProcessSpec::make_output(process.dump, "dump");
  process.files[kDiscardFd] = VmmProcess::ProcessSpec::make_output(process.discard, "discard");
  pass_file(process, own, guest::kLaneSerial, process.make_lane());
  own.link(guest::kWorkspaceSerial, std::string(store::kWorkspaceFile));
  return process;
}

}  // namespace

std::vector<Disk> disks(const MachineSpec& spec) {
  static_assert(guest::kScratchSerial == store::kScratchFile);
  std::vector<Disk> all{{cat(guest::kRootSerial), true},
                        {cat(guest::kScratchSerial), false},
                        {cat(guest::kLaneSerial), false},
                        {cat(guest::kWorkspaceSerial), true}};
  for (const VolumeDisk& disk : list_disks(spec.volume_disks)) all.push_back({disk.name, !disk.writable});
  return all;
}

// A guest learns each disk's size as it boots. After that, a small hole leaves it nowhere else to fill.
void add_volume_disks(const io::OwnedFolder& own, const VolumeDisks& counts, const std::vector<VolumeFile>& volumes,
                      bool boots) {
  for (const VolumeDisk& disk : list_disks(counts)) {
    const auto is_there = [&](const VolumeFile& one) { return one.disk.name == disk.name && one.is_there_at_launch; };
    const std::string hole = disk.writable ? disk.name + ".hole" : disk.file();
    io::create_sparse(own / hole, boots || !disk.writable ? kLargestVolume : kPageSize);
    if (!disk.writable) check(chmod((own / hole).c_str(), jail::kSharedMode), "cannot protect", own / hole);
    own.link(disk.name, std::ranges::any_of(volumes, is_there) ? disk.file() : hole);
  }
}

// The kernel passes settings that it does not know on to the agent, as its environment.
std::string kernel_options(const MachineSpec& spec, std::string_view more) {
  std::string options = cat(kKernelOptions, " ", more, " ", guest::kVsockVariable, "=1");
  std::string device = "vda";
  for (const Disk& disk : disks(spec)) {
    options += cat(" ", guest::kDiskVariable, disk.name, "=", device);
    ++device.back();
  }
  return options;
}

void pass_file(VmmProcess::ProcessSpec& process, const io::OwnedFolder& own, std::string_view name, Fd file) {
  const int number = std::max(kDiscardFd, process.files.empty() ? 0 : process.files.rbegin()->first) + 1;
  process.files[number] = std::move(file);
  own.link(name, io::fd_path(number));
}

HttpVmm::HttpVmm(Runtime runtime, const std::string& folder, const Script& script, Requests boot, Prepare prepare,
                 OnExit on_exit)
    : VmmProcess(std::move(runtime), script.name, folder, std::move(on_exit)), script_(script), boot_(std::move(boot)) {
  launch([prepare = std::move(prepare)](const io::OwnedFolder& own) { return with_own_disks(prepare(own), own); });
}

HttpVmm::HttpVmm(Runtime runtime, const Script& script, SurvivingVmm survivor, OnExit on_exit)
    : VmmProcess(std::move(runtime), script.name, survivor.label.folder, std::move(on_exit)), script_(script) {
  take_over(std::move(survivor));
  process_spec().kept.clear();
}

// The VMM takes one request at a time, so it has finished the last daemon's when it answers this one.
io::Task<> HttpVmm::rejoin() {
  on_launched();
  const std::string description = co_await api_->ask(script_.describe);
  if (description.find(R"("Paused")") == std::string::npos) co_return;
  if (script_.repeats_pause) co_await set_paused(true);
  co_await set_paused(false);
}

void HttpVmm::on_launched() { api_.emplace(loop(), cat(inside(), "/", kApiSocket)); }

std::shared_ptr<Fd> HttpVmm::hold_inside() const {
  return std::make_shared<Fd>(open(inside().c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
}

io::Task<> HttpVmm::request(Requests requests) {
  const Status status = co_await api_->send(std::move(requests)).result();
  if (!status.ok()) throw Failure(Code::io_error, cat(script_.name, " ", status.error().message));
}

io::Task<> HttpVmm::set_paused(bool paused) {
  const Requests& requests = paused ? script_.pause : script_.resume;
  co_await api_->send(requests);
  if (paused)
    save_workers().post([discarded = process_spec().discard] { std::ignore = ftruncate(discarded->get(), 0); });
}

io::Task<> HttpVmm::insert_workspace(io::Workers& workers, std::string image) {
  if (script_.reopen != nullptr) return VmmProcess::insert_workspace(workers, std::move(image));
  return workers.run([folder = folder(), image] { fill_workspace(folder, image); });
}

io::Task<> HttpVmm::reopen_workspace() { return api_->send(script_.reopen(guest::kWorkspaceSerial)); }

// A snapshot holds each disk's path, so that stays the same, and only the link there changes.
io::Task<> HttpVmm::insert_volume(io::Workers& workers, VolumeFile volume) {
  const std::shared_ptr<Fd> held = hold_inside();
  co_await workers.run([&] {
    if (!volume.disk.writable) return link_volume(folder(), volume);
    unlinkat(held->get(), volume.disk.name.c_str(), 0);
    check(symlinkat(volume.disk.file().c_str(), held->get(), volume.disk.name.c_str()), "cannot link a volume");
  });
  co_await request(script_.reopen(volume.disk.name));
}

io::Task<store::PartReader> HttpVmm::dump() {
  const std::shared_ptr<Fd> held = hold_inside();
  check(held->get(), "cannot open its VMM's folder");
  const std::string dump_folder = cat(io::fd_path(held->get()), "/", kDumpFolder);
  std::string refusal;
  if (!script_.dump.empty()) {
    co_await save_workers().run([&] {
      std::filesystem::remove_all(dump_folder);
      check(mkdir(dump_folder.c_str(), 0700), "cannot make the folder", dump_folder);
      check(chmod(dump_folder.c_str(), 0777), "cannot open up",
            dump_folder);  // to the VMM's uid, in a folder that is private
      io::create_sparse(cat(dump_folder, "/", kCopiedMemory), 0);
    });
    const Status dumped = co_await api_->send(script_.dump).result();
    if (!dumped.ok()) refusal = dumped.error().message;
  }
  co_return [read = script_.read_dump, held, dump_folder, file = process_spec().dump, refusal](store::PartSink& sink) {
    read(sink, dump_folder, *file, refusal);
  };
}

io::Task<> HttpVmm::run() {
  const Requests& requests = boots() ? boot_ : script_.restore;
  co_await request(requests);
  // Cloud Hypervisor would boot a guest that has crashed again, and with no kernel it ends instead.
  if (boots()) unlink(cat(inside(), "/", kKernelFile).c_str());
}

// Only Firecracker's release builds for musl have filters. A changed program boots its templates again.
void HttpVmm::confirm() {
  if (!boots()) return;
  const bool jail_has_one = !process_spec().confinement.jail->missing_layers().contains("seccomp");
  if (!io::has_own_filter(pid(), jail_has_one ? 1 : 0))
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

io::Task<> HttpVmm::save(std::string folder) {
  co_await request(script_.save);
  allow_exit();
  const std::shared_ptr<Fd> made = hold_inside();
  co_await save_workers().run([&] {
    script_.keep(io::fd_path(made->get()), folder);
    for (const std::string_view name : {store::kMemoryFile, store::kScratchFile})
      io::keep_file(this->folder(), folder, name);
  });
}

}  // namespace sandpool::vmm::http
