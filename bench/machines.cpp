#include <fcntl.h>

#include "bench/peers.h"
#include "images/debian.h"
#include "io/host.h"
#include "machine/machine.h"
#include "vmm/clone_files.h"
#include "vmm/qemu/arguments.h"
#include "vmm/qemu/backend.h"
#include "vmm/qemu/vmm.h"

namespace sandpool::bench {
namespace {

namespace qemu = vmm::qemu;

/// With memory of QEMU's own in place of the template's file, a migration carries all of it.
qemu::QemuVmm::ProcessSpec plain_recipe(std::vector<std::string> argv, uint64_t memory,
                                        const std::vector<std::string>& files) {
  for (std::string& argument : argv) {
    if (argument.starts_with("memory-backend-file")) argument = cat("memory-backend-ram,id=ram,size=", memory);
  }
  qemu::QemuVmm::ProcessSpec recipe{std::move(argv)};
  int number = qemu::kRootFd;
  for (const std::string& path : files) recipe.files[number++] = open_file(path, O_RDONLY);
  return recipe;
}

qemu::Setup plain_setup() {
  static const vmm::Program program = qemu::find_qemu({});
  return {.binary = program.path, .kvm = io::kvm_problem().empty(), .release = program.release};
}

}  // namespace

Machines::Machines() : backend_(backend_measured()) {
  image_ = images::ensure_image(config_, {}, {});
  spec_ = images::spec_for(image_, {});
  spec_.initramfs = folder_ / "initramfs";
  images::write_initramfs(spec_.initramfs, image_, read_text(spec_.agent));
}

double Machines::run(const Make& make, const std::string& save_to, const Job& job) {
  io::Loop loop;
  io::Workers workers(loop, 1);
  const TimePoint start = Clock::now();
  machine::Machine machine(loop, "peer", config_.limits,
                           [&](vmm::Vmm::OnExit on_exit) {
                             return make({loop, workers}, std::move(on_exit));
                           },
                           {});
  io::block_on(loop, machine.start({})).value();
  double taken = 0;
  const auto on_output = [&](std::string_view /*stream*/, std::string_view data) {
    if (trim(data) == job.line) taken = milliseconds_since(start);
  };
  io::block_on(loop, machine.agent()->ask("exec", {{"argv", protocol::to_value(job.argv)}}, on_output)).value();
  require(taken > 0, "a guest gave the wrong answer");
  if (!save_to.empty()) {
    const TimePoint saving = Clock::now();
    io::block_on(loop, machine.save(save_to)).value();
    taken = milliseconds_since(saving);
  }
  io::block_on(loop, machine.stop({})).value();
  return taken;
}

double Machines::cold_boot() {
  return run([&](vmm::Runtime runtime, vmm::Vmm::OnExit on_exit) {
    return backend_->boot(std::move(runtime), spec_, folder_ / "machine", std::move(on_exit));
  });
}

void Machines::save_plainly() {
  const qemu::Setup setup = plain_setup();
  const auto prepare = [&](const io::OwnedFolder& own) {
    vmm::add_boot_disk(own, spec_, jail::Jail::of(config_));
    write_text(own / store::kMemoryFile, "");
    return plain_recipe(qemu::boot_arguments(setup, spec_, io::measure_tsc_khz()), spec_.memory,
                        {spec_.root, spec_.kernel, spec_.initramfs});
  };
  run(
      [&](vmm::Runtime runtime, vmm::Vmm::OnExit on_exit) {
        return std::make_unique<qemu::QemuVmm>(std::move(runtime), folder_ / "machine", setup, nullptr, prepare,
                                               std::move(on_exit));
      },
      folder_.path());
}

Machines::Make Machines::plain_clone(bool limited) {
  if (!std::exchange(saved_, true)) save_plainly();
  std::vector<std::string> argv = qemu::restore_arguments(plain_setup(), spec_);
  if (!limited) argv.insert(argv.end(), {"-global", "migration.x-max-bandwidth=1T"});
  const auto prepare = [this, argv](const io::OwnedFolder& own) {
    vmm::add_boot_disk(own, {.scratch = folder_ / store::kScratchFile}, jail::Jail::of(config_));
    for (const std::string_view saved_to : {store::kMemoryFile, store::kStateFile}) write_text(own / saved_to, "");
    return plain_recipe(argv, spec_.memory, {spec_.root, folder_ / store::kStateFile});
  };
  return [this, prepare, setup = plain_setup()](vmm::Runtime runtime, vmm::Vmm::OnExit on_exit) {
    return std::make_unique<qemu::QemuVmm>(std::move(runtime), folder_ / "machine", setup, std::make_shared<Fd>(),
                                           prepare, std::move(on_exit));
  };
}

double Machines::plain_restore() { return run(plain_clone(true)); }

double Machines::full_migration(const Job& job, bool limited) {
  const testing::TempFolder destination;
  return run(plain_clone(limited), destination.path(), job);
}

}  // namespace sandpool::bench
