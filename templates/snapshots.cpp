#include "templates/snapshots.h"

#include <fcntl.h>

#include <algorithm>

#include "config/mirrors.h"
#include "core/text.h"
#include "images/debian.h"
#include "machine/blocking_machine.h"
#include "vmm/clone_files.h"

namespace sandpool::templates {
namespace {

constexpr const char* kPartsIn = "/parts";
constexpr Millis kBetweenChecks{200};
/// For a service with no check to fail in.
constexpr Millis kSettlingTime{1000};

void start_service(machine::BlockingMachine& guest, const TemplateConfig& settings,
                   const images::BuildControl& control) {
  const Service& service = settings.service;
  const std::string title = "the start command " + machine::title_of(service.start);
  control.progress("starting " + machine::title_of(service.start));
  const std::string process =
      guest.call("spawn", protocol::to_map(machine::process_of(settings, service.start))).value()["process"].text();
  const auto ended = [&] { return guest.command("wait", protocol::to_map(protocol::Wait{process})); };
  const bool has_check = service.ready_port != 0 || !service.ready.empty();
  const TimePoint deadline = Clock::now() + service.ready_timeout;
  while (true) {
    guest.sleep(has_check ? kBetweenChecks : kSettlingTime);
    // One that ends well may have left a server behind.
    auto state = guest.call("wait", protocol::to_map(protocol::Wait{process, Millis(0)}));
    if (state.ok() && state.value()["exit_code"].number() != 0)
      throw Failure(Code::template_failed, cat(title, " ", ended().ending()));
    std::string unmet;
    if (service.ready_port != 0 && !guest.listens_on(service.ready_port))
      unmet = cat("nothing listens on port ", service.ready_port);
    if (!service.ready.empty()) {
      protocol::NewProcess check = machine::process_of(settings, service.ready);
      check.timeout =
          std::clamp(elapsed(Clock::now(), deadline), kSettlingTime, machine::BlockingMachine::kLongestStep);
      const machine::BlockingMachine::CommandResult ran = guest.command("exec", protocol::to_map(check));
      if (ran.status.exit_code != 0) unmet = cat(machine::title_of(service.ready), " ", ran.ending());
    }
    if (unmet.empty()) return;
    if (Clock::now() < deadline) continue;
    guest.call("signal", protocol::to_map(protocol::Signal{process, SIGKILL}));
    const std::string output = printable(trim(ended().last_output));
    throw Failure(Code::template_failed,
                  cat(title, " was not ready within ", format_duration(service.ready_timeout), ", as ", unmet,
                      "; mend it, or raise ready_timeout", output.empty() ? "" : ". Its output: ", output));
  }
}

}  // namespace

// Encoded, so that no two different sets of inputs read the same.
std::string snapshot_inputs(const images::CacheEntry& debian, const std::string& root_key,
                            const TemplateConfig& settings, const vmm::Backend& backend) {
  const vmm::MachineSpec spec = images::spec_for(debian, settings);
  std::string inputs;
  protocol::encode(protocol::Array{debian.build_id, root_key, images::digest(read_text(spec.agent)),
                                   backend.fingerprint(spec), protocol::to_value(settings.env), settings.cwd,
                                   settings.user, protocol::to_value(settings.warmup),
                                   settings.python ? protocol::Value(*settings.python) : protocol::Value(),
                                   protocol::to_value(settings.service.start),
                                   protocol::to_value(settings.service.ready), uint64_t{settings.service.ready_port}},
                   inputs);
  return inputs;
}

void boot_and_save(const images::CacheEntry& debian, const std::string& root, const TemplateConfig& settings,
                   const vmm::Backend& backend, const std::string& folder, const images::BuildControl& control) {
  vmm::MachineSpec spec = images::spec_for(debian, settings);
  const bool is_plain_debian = std::exchange(spec.root, root) == root;
  spec.initramfs = folder + "/initramfs";
  images::write_initramfs(spec.initramfs, debian, read_text(spec.agent));
  boot_and_save(backend, spec, settings, folder, control, is_plain_debian);
}

store::Parts boot_and_save(const vmm::Backend& backend, const vmm::MachineSpec& spec, const TemplateConfig& settings,
                           const std::string& folder, const images::BuildControl& control, bool is_plain_debian) {
  control.progress("booting");
  machine::BlockingMachine guest(backend, spec, folder + "/machine", control.stop);
  guest.start();

  control.progress("warming up");
  guest.call("prepare", protocol::to_map(protocol::guest::Prepare{machine::process_of(settings, {})})).value();
  if (protocol::Strings argv = apt_mirror_command(settings.env); is_plain_debian && !argv.empty())
    guest.run({"mirrors", machine::process_of({.env = settings.env}, {}), {{"exec", std::move(argv)}}});
  // The default warm-up fills a guest kernel's cache of files. gVisor uses the host's, and each file that it has seen
  // only makes its snapshot slower to restore.
  TemplateConfig script = settings;
  if (!backend.has_own_kernel() && script.warmup == TemplateConfig().warmup) script.warmup.clear();
  guest.run(machine::warmup_script(script));
  if (!settings.service.start.empty()) start_service(guest, settings, control);

  control.progress("saving the snapshot");
  make_folders(folder + kPartsIn, 0700);
  guest.save(folder + kPartsIn);
  return vmm::open_parts(folder + kPartsIn);
}

store::BaseSnapshot open_snapshot(const images::CacheEntry& debian, const std::string& root,
                                  const TemplateConfig& settings, const vmm::Backend& backend,
                                  const std::string& folder) {
  const vmm::MachineSpec spec = images::spec_for(debian, settings);
  store::BaseSnapshot base{"", vmm::hardware_of(spec, backend), vmm::open_parts(folder + kPartsIn)};
  base.files.emplace(store::kRootRole, open_file(root, O_RDONLY));
  if (backend.has_own_kernel()) {
    base.files.emplace(store::kKernelRole, open_file(spec.kernel, O_RDONLY));
    base.files.emplace(store::kInitramfsRole, open_file(folder + "/initramfs", O_RDONLY));
  }
  return base;
}

void try_template(const machine::LoadedSnapshot& built, const TemplateConfig& settings, Millis limit, bool may_fail,
                  const std::string& machine_folder, const images::BuildControl& control) {
  control.progress("trying a sandbox");
  machine::BlockingMachine guest(*built.snapshot, machine_folder, control.stop);
  guest.start();
  if (settings.after_copy) guest.run(machine::after_copy_script(*settings.after_copy), limit);
  guest.run(machine::prime_script(settings, may_fail), limit);
}

}  // namespace sandpool::templates
