#include "pool/templates.h"

#include <fcntl.h>

#include "core/text.h"
#include "pool/image.h"
#include "pool/sandbox.h"
#include "vmm/clone_files.h"

namespace sandpool::pool {
namespace {

constexpr const char* kPartsIn = "/parts";
constexpr auto kLongestBoot = std::chrono::minutes(2);
constexpr auto kLongestStep = std::chrono::minutes(10);

/// A booted machine that is driven one step at a time.
class Booted {
 public:
  Booted(const vmm::Backend& backend, const vmm::Blueprint& blueprint, const std::string& folder,
         const BuildControl& control)
      : control_(control),
        sandbox_(loop_, "sandpool", Limits{.start_timeout = kLongestBoot, .agent_timeout = kLongestStep},
                 [&](vmm::Machine::Events events) {
                   return backend.boot({loop_, workers_}, blueprint, folder, std::move(events));
                 },
                 {.on_ready = step_done(), .on_lost = [this](const std::string& why) {
                    failure_ = {Code::template_failed, why};
                  }}) {
    sandbox_.start();
    watch_for_cancellation();
  }

  Booted(const Booted&) = delete;
  Booted& operator=(const Booted&) = delete;

  ~Booted() {
    bool stopped = false;
    sandbox_.stop({Code::cancelled, "the build has ended"}, [&] { stopped = true; });
    loop_.run_until([&] { return stopped; });
  }

  Sandbox& sandbox() { return sandbox_; }
  io::Task step_done() {
    return [this] { done_ = true; };
  }

  void wait() {
    step_deadline_ = Clock::now() + kLongestStep + std::chrono::seconds(5);
    loop_.run_until([this] { return done_ || failure_; });
    done_ = false;
    if (failure_) throw Failure(*failure_);
  }

  void save(const std::string& folder) {
    sandbox_.machine().save(folder, [this](const Status& status) {
      if (!status.ok()) failure_ = status.error();
      done_ = true;
    });
    wait();
  }

 private:
  void watch_for_cancellation() {
    ticker_.after(Millis(100), [this] {
      if (control_.cancelled) failure_ = {Code::cancelled, "the build was interrupted"};
      if (Clock::now() > step_deadline_)
        failure_ = {Code::timeout, "a step took more than " + format_duration(kLongestStep)};
      watch_for_cancellation();
    });
  }

  const BuildControl& control_;
  bool done_ = false;
  std::optional<Error> failure_;
  TimePoint step_deadline_ = TimePoint::max();
  io::Loop loop_;
  io::Workers workers_{loop_, 1};
  io::Timer ticker_{loop_};
  Sandbox sandbox_;
};

void boot_and_save(const vmm::Backend& backend, const vmm::Blueprint& blueprint, const TemplateConfig& settings,
                   const std::string& folder, const BuildControl& control) {
  control.progress("booting");
  Booted guest(backend, blueprint, folder + "/machine", control);
  guest.wait();

  control.progress("warming up");
  protocol::guest::Prepare prepare;
  prepare.user = settings.user;
  if (!settings.cwd.empty()) prepare.cwd = settings.cwd;
  guest.sandbox().require("prepare", protocol::to_map(prepare), guest.step_done());
  guest.wait();
  guest.sandbox().run_script(settings, Sandbox::Script::warmup, kLongestStep, guest.step_done());
  guest.wait();
  guest.sandbox().require("sync", {}, guest.step_done());
  guest.wait();

  control.progress("saving the snapshot");
  make_folders(folder + kPartsIn, 0700);
  guest.save(folder + kPartsIn);
}

/// Encoded, so that no two different sets of inputs read the same.
std::string snapshot_inputs(const CacheEntry& image, std::string_view agent, std::string fingerprint,
                            const TemplateConfig& settings) {
  std::string inputs;
  protocol::encode(
      protocol::Array{image.build_id, digest(agent), std::move(fingerprint), protocol::to_value(settings.env),
                      settings.cwd, settings.user, protocol::to_value(settings.warmup),
                      settings.python ? protocol::Value(*settings.python) : protocol::Value()},
      inputs);
  return inputs;
}

}  // namespace

Template prepare_template(const Config& config, const TemplateConfig& settings,
                          const std::shared_ptr<const vmm::Backend>& backend, const BuildControl& control) {
  CacheEntry image = ensure_image(config, settings, control);
  vmm::Blueprint blueprint = blueprint_for(image, settings);
  const std::string agent = read_text(blueprint.agent);
  const std::string inputs = snapshot_inputs(image, agent, backend->fingerprint(blueprint), settings);
  CacheEntry saved = cached(config.cache_dir + "/snapshots", inputs, control, [&](const std::string& folder) {
    blueprint.initramfs = folder + "/initramfs";
    write_initramfs(blueprint.initramfs, image, agent);
    boot_and_save(*backend, blueprint, settings, folder, control);
  });
  store::Seed seed{saved.build_id,
                   {backend->traits(), blueprint.vcpus, blueprint.memory, blueprint.disk},
                   vmm::open_parts(saved.folder + kPartsIn)};
  seed.files.emplace(store::kRootRole, open_file(blueprint.root, O_RDONLY));
  if (backend->has_own_kernel()) {
    seed.files.emplace(store::kKernelRole, open_file(blueprint.kernel, O_RDONLY));
    seed.files.emplace(store::kInitramfsRole, open_file(saved.folder + "/initramfs", O_RDONLY));
  }
  auto snapshot = backend->load(blueprint, vmm::loadable(*backend, seed.parts));
  return {std::move(snapshot), std::make_shared<Origin>(Origin{backend, nullptr, std::move(seed)}),
          std::make_shared<std::pair<CacheEntry, CacheEntry>>(std::move(image), std::move(saved))};
}

void boot_disk(const vmm::Backend& backend, const vmm::Blueprint& blueprint, const std::string& machine_folder,
               const std::string& folder, const BuildControl& control) {
  Booted guest(backend, blueprint, machine_folder, control);
  guest.wait();
  guest.sandbox().require("sync", {}, guest.step_done());
  guest.wait();
  guest.save(folder);
}

}  // namespace sandpool::pool
