#include "vmm/cloud_hypervisor/backend.h"

#include <fcntl.h>
#include <linux/kvm.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "core/text.h"
#include "protocol/guest.h"
#include "vmm/http/backend.h"

// By itself, Cloud Hypervisor copies all memory into each machine that it restores. But it leaves a shared map of a
// file out of a snapshot, and reads a machine's settings from the snapshot's folder. So a template boots on a shared
// map, and its clones are told to map the same bytes privately.
namespace sandpool::vmm::cloud_hypervisor {
namespace {

using nlohmann::json;

/// Its own names for the parts of a snapshot.
constexpr std::string_view kSettings = "config.json";
constexpr std::string_view kDevices = "state.json";

constexpr std::string_view kOwnFolder = "file://.";

http::Request call(std::string_view action, const json& body = {}) {
  return {"PUT", cat("/api/v1/vm.", action), body.is_null() ? "" : body.dump()};
}

http::Requests boot_requests(const MachineSpec& spec, const nlohmann::json& limiter) {
  json disks = json::array();
  for (const http::Disk& disk : http::disks(spec)) {
    // A request has at most as many pages as its queue has entries. seccomp does not see what goes through a ring.
    disks.push_back({{"path", disk.name},
                     {"serial", disk.name},
                     {"readonly", disk.read_only},
                     {"image_type", "Raw"},
                     {"queue_size", disk.read_only ? 128 : 1024},
                     {"disable_io_uring", true},
                     {"disable_aio", true}});
    if (!disk.read_only && disk.name != protocol::guest::kLaneSerial && !limiter.is_null())
      disks.back()["rate_limiter_config"] = limiter;
  }
  const json zone{{"id", "ram"}, {"size", spec.memory}, {"file", store::kMemoryFile}, {"shared", true}};
  const json settings{{"cpus", {{"boot_vcpus", spec.vcpus}, {"max_vcpus", spec.vcpus}, {"nested", false}}},
                      {"memory", {{"size", 0}, {"thp", false}, {"zones", json::array({zone})}}},
                      {"payload",
                       {{"kernel", http::kKernelFile},
                        {"initramfs", http::kInitramfsFile},
                        {"cmdline", http::kernel_options(spec, "reboot=k")}}},
                      {"disks", disks},
                      {"vsock", {{"cid", http::kGuestCid}, {"socket", http::kVsockSocket}}},
                      {"serial", {{"mode", "Tty"}}},
                      {"console", {{"mode", "Off"}}}};
  return {call("create", settings), call("boot")};
}

bool no_deeper(int depth, json::parse_event_t /*event*/, json& /*value*/) {
  return depth < 32 ? true : throw Failure(Code::too_large, "its state is nested too deeply");
}

void keep(const std::string& from, const std::string& to) {
  io::keep_made_file(from, to, kDevices);
  if (struct stat copied{}; stat(cat(from, "/", http::kCopiedMemory).c_str(), &copied) == 0 && copied.st_size > 0)
    io::keep_made_file(from, to, http::kCopiedMemory);
  json settings = json::parse(read_text(io::fd_path(io::open_untrusted(cat(from, "/", kSettings)).get())), no_deeper);
  settings.at("memory").at("zones").at(0).at("shared") = false;
  settings.at("payload").erase("initramfs");  // or each clone would open it
  write_text(cat(to, "/", kSettings), settings.dump());
}

// A snapshot of a private map would copy all of it. But the devices are written first, and the snapshot ends with an
// error if the file for memory exists already. What is left to do is to take the memory off the list of things to load.
void read_dump(store::PartSink& sink, const std::string& folder, const Fd& /*file*/, const std::string& refusal) {
  std::string devices;
  try {
    json state = json::parse(read_text(io::fd_path(io::open_untrusted(cat(folder, "/", kDevices)).get())), no_deeper);
    json& text = state.at("/snapshots/memory-manager/snapshot_data/state"_json_pointer);
    json memory = json::parse(text.get<std::string>(), no_deeper);
    memory.at("memory_ranges").at("data") = json::array();
    text = memory.dump();
    devices = state.dump();
  } catch (const std::exception& exception) {
    throw Failure(Code::io_error,
                  cat("Cloud Hypervisor did not save its devices (", printable(exception.what()), "); it ", refusal));
  }
  store::read_bytes(sink, kDevices, devices);
}

// With the time of day in its saved clock, KVM moves the guest's clocks on by the snapshot's age, the monotonic one
// included. Every timeout in a checkpoint would then run out as it starts. The agent sets the time of day by itself.
void stop_clock(store::Parts& parts) {
  const auto part = parts.find(kDevices);
  if (part == parts.end()) return;
  try {
    json state = json::parse(read_text(io::fd_path(part->second.get())), no_deeper);
    json& text = state.at("/snapshot_data/state"_json_pointer);
    json machine = json::parse(text.get<std::string>(), no_deeper);
    json& flags = machine.at("clock").at("Kvm").at(offsetof(kvm_clock_data, flags));  // it is a list of bytes
    flags = flags.get<uint8_t>() & ~KVM_CLOCK_REALTIME;
    text = machine.dump();
    part->second = io::memory_file(kDevices);
    write_at(part->second, 0, state.dump(), "its saved devices");
    io::seal(part->second);
  } catch (const json::exception& exception) {
    throw Failure(Code::unsupported, cat("Cloud Hypervisor saved its clock in an unknown form (",
                                         printable(exception.what()), "); use a version that the manual names"));
  }
}

http::HttpVmm::Script script() {
  return {.name = "Cloud Hypervisor",
          .restore = {call("restore", {{"source_url", kOwnFolder}, {"resume", true}})},
          .save = {call("pause"), call("snapshot", {{"destination_url", kOwnFolder}})},
          .keep = keep,
          .pause = {call("pause")},
          .resume = {call("resume")},
          .describe = {"GET", "/api/v1/vm.info"},
          .dump = {call("snapshot", {{"destination_url", cat(kOwnFolder, "/", http::kDumpFolder)}})},
          .read_dump = read_dump};
}

}  // namespace

jail::Policy policy() {
  jail::Policy allowed = http::common_policy();
  allowed.allow_zeroing_in_place().allow_device("/dev/urandom").allow_calls("umask msync flock statfs");
  allowed.allow_call("prctl", 0, {PR_SCHED_CORE});  // it keeps other tasks off the cores of its vCPUs
  return allowed.allow_call("fcntl", 1, {F_OFD_GETLK, F_OFD_SETLK});
}

std::unique_ptr<Backend> make_backend(const Config& config) {
  static const http::Flavour flavour{.requirement = {"cloud-hypervisor", "cloud-hypervisor", "cloud-hypervisor v", "53",
                                                     "put a release of Cloud Hypervisor on the PATH"},
                                     .options = {"--api-socket", cat("path=", http::kApiSocket)},
                                     .boot = boot_requests,
                                     .script = script(),
                                     .policy = policy(),
                                     .adapt = stop_clock};
  return http::make_backend(config, flavour);
}

}  // namespace sandpool::vmm::cloud_hypervisor
