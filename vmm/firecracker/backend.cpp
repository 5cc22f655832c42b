#include "vmm/firecracker/backend.h"

#include <fcntl.h>

#include <nlohmann/json.hpp>

#include "core/text.h"
#include "protocol/guest.h"
#include "vmm/http/backend.h"

namespace sandpool::vmm::firecracker {
namespace {

using nlohmann::json;

http::Request put(std::string path, const json& body) { return {"PUT", std::move(path), body.dump()}; }

/// Firecracker passes on whatever KVM offers, and KVM's code for nested guests is a large target.
json without_nested_virtualisation() {
  const auto clear = [](const char* leaf, size_t bit) {
    const json in_ecx{{"register", "ecx"},
                      {"bitmap", cat("0b", std::string(31 - bit, 'x'), "0", std::string(bit, 'x'))}};
    return json{{"leaf", leaf}, {"subleaf", "0x0"}, {"flags", 0}, {"modifiers", json::array({in_ecx})}};
  };
  constexpr size_t kVmx = 5;
  constexpr size_t kSvm = 2;
  return {{"cpuid_modifiers", json::array({clear("0x1", kVmx), clear("0x80000001", kSvm)})}};
}

http::Requests boot_requests(const MachineSpec& spec, const nlohmann::json& limiter) {
  http::Requests requests{put("/machine-config", {{"vcpu_count", spec.vcpus}, {"mem_size_mib", spec.memory / kMiB}}),
                          put("/cpu-config", without_nested_virtualisation()),
                          put("/boot-source", {{"kernel_image_path", http::kKernelFile},
                                               {"initrd_path", http::kInitramfsFile},
                                               {"boot_args", http::kernel_options(spec, "reboot=k pci=off")}})};
  for (const http::Disk& disk : http::disks(spec)) {
    json drive{{"drive_id", disk.name},
               {"path_on_host", disk.name},
               {"is_root_device", false},
               {"is_read_only", disk.read_only}};
    const bool is_on_disk = !disk.read_only && disk.name != protocol::guest::kLaneSerial;
    if (is_on_disk && !limiter.is_null()) drive["rate_limiter"] = limiter;
    if (is_on_disk && disk.name != store::kScratchFile) drive["cache_type"] = "Writeback";  // or it would ignore a sync
    requests.push_back(put(cat("/drives/", disk.name), drive));
  }
  requests.push_back(put("/vsock", {{"guest_cid", http::kGuestCid}, {"uds_path", http::kVsockSocket}}));
  requests.push_back(put("/actions", {{"action_type", "InstanceStart"}}));
  return requests;
}

http::Request set_state(std::string_view state) { return {"PATCH", "/vm", json{{"state", state}}.dump()}; }

http::Requests reopen(std::string_view disk) {
  return {{"PATCH", cat("/drives/", disk), json{{"drive_id", disk}, {"path_on_host", disk}}.dump()}};
}

void keep(const std::string& from, const std::string& to) { io::keep_made_file(from, to, store::kStateFile); }

void read_dump(store::PartSink& sink, const std::string& /*folder*/, const Fd& file, const std::string& /*refusal*/) {
  store::read_bytes(sink, store::kStateFile, read_text(io::fd_path(file.get())));
}

http::HttpVmm::Script script() {
  // Firecracker maps a memory file privately. Tracking keeps down what a snapshot writes, all of which is thrown away.
  const json load{{"snapshot_path", store::kStateFile},
                  {"mem_backend", {{"backend_type", "File"}, {"backend_path", store::kMemoryFile}}},
                  {"track_dirty_pages", true},
                  {"resume_vm", true}};
  const json whole{{"snapshot_path", store::kStateFile}, {"mem_file_path", store::kMemoryFile}};
  const json devices{{"snapshot_type", "Diff"},
                     {"snapshot_path", io::fd_path(http::kDumpFd)},
                     {"mem_file_path", io::fd_path(http::kDiscardFd)}};
  return {.name = "Firecracker",
          .restore = {put("/snapshot/load", load)},
          .save = {set_state("Paused"), put("/snapshot/create", whole)},
          .keep = keep,
          // After any pause, vsock waits for the guest to answer a reset that only a snapshot sends.
          .pause = {set_state("Paused"), put("/snapshot/create", devices)},
          .resume = {set_state("Resumed")},
          .describe = {"GET", "/"},
          .repeats_pause = true,
          .reopen = reopen,
          .read_dump = read_dump};
}

}  // namespace

jail::Policy policy() {
  return http::common_policy().allow_calls("mincore msync memfd_create").allow_call("fcntl", 1, {F_ADD_SEALS});
}

std::unique_ptr<Backend> make_backend(const Config& config) {
  static const http::Flavour flavour{
      .requirement = {"firecracker", "firecracker", "Firecracker v", "1.16.1",
                      "put a release of Firecracker on the PATH"},
      .options = {"--api-sock", std::string(http::kApiSocket), "--level", "Error"},
      .boot = boot_requests,
      .script = script(),
      .policy = policy(),
      // Its makers do not support a snapshot on another kernel, where KVM's saved state may mean something else.
      .needs_same_kernel = true};
  return http::make_backend(config, flavour);
}

}  // namespace sandpool::vmm::firecracker
