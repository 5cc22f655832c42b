#include "bench/peers.h"

#include <unistd.h>

#include "core/text.h"
#include "pool/image.h"
#include "pool/sandbox.h"

namespace sandpool::bench {
namespace {

constexpr std::string_view kBundle = R"({
  "ociVersion": "1.0.0",
  "process": {"user": {"uid": 0, "gid": 0}, "args": ["/bin/echo", "hello"], "env": ["PATH=/usr/bin:/bin"], "cwd": "/"},
  "root": {"path": "root", "readonly": true},
  "mounts": [{"destination": "/proc", "type": "proc", "source": "proc"}],
  "linux": {"namespaces": [{"type": "pid"}, {"type": "ipc"}, {"type": "uts"}, {"type": "mount"}, {"type": "network"}]}
})";

std::string require_program(const std::string& name) {
  const auto path = find_program(name);
  if (!path) throw Failure(Code::unsupported, name + " is not installed");
  return *path;
}

}  // namespace

double milliseconds_since(TimePoint start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

Peers::Peers() : config_{.backend = testing::backend_under_test()}, backend_(vmm::make_backend(config_)) {
  const std::atomic<bool> never = false;
  image_ = pool::ensure_image(config_.cache_dir, {}, {never, [](std::string_view /*step*/) {}});
  blueprint_ = pool::blueprint_for(image_, {});
  blueprint_.initramfs = folder_ / "initramfs";
  pool::write_initramfs(blueprint_.initramfs, image_, read_text(libexec_path("sandpool-agent")));
}

double Peers::cold_boot() {
  io::Loop loop;
  io::Workers workers(loop, 1);
  bool ready = false;
  std::optional<double> taken;
  std::string failure;

  const TimePoint start = Clock::now();
  pool::Sandbox sandbox(loop, "cold", config_.limits,
                        [&](vmm::Machine::Events events) {
                          return backend_->boot({loop, workers}, blueprint_, folder_ / "machine", std::move(events));
                        },
                        {[&] { ready = true; }, [&](const std::string& why) { failure = why; }});
  sandbox.start();
  loop.run_until([&] { return ready || !failure.empty(); });
  if (ready) {
    sandbox.agent()->call("exec", {{"argv", protocol::Array{"/bin/echo", "hello"}}},
                          {.on_done = [&](const auto& /*status*/) { failure = "/bin/echo did not print its argument"; },
                           .on_output =
                               [&](std::string_view /*stream*/, const std::string& data) {
                                 if (data == "hello\n") taken = milliseconds_since(start);
                               }});
  }
  loop.run_until([&] { return !failure.empty(); });
  bool stopped = false;
  sandbox.stop({}, [&] { stopped = true; });
  loop.run_until([&] { return stopped; });
  if (!taken) throw Failure(Code::internal, "the cold boot failed: " + failure);
  return *taken;
}

void Peers::make_bundle() {
  io::run_tool({.argv = {require_program("fsck.erofs"), "--extract=root", blueprint_.root}, .folder = folder_.path()},
               {std::chrono::minutes(5)});
  write_text(folder_ / "config.json", kBundle);
  sync();  // or the write-back would compete with what is measured
}

double Peers::runsc_run() {
  io::Launch launch{
      .argv = {require_program("runsc"), "--root", folder_ / "runsc", "--network=none", "--ignore-cgroups"},
      .env = io::inherited_environment(),
      .folder = folder_.path()};
  if (containers_ == 0) make_bundle();
  if (geteuid() != 0) launch.argv.emplace_back("--rootless");
  launch.argv.insert(launch.argv.end(), {"run", cat("bench-", ++containers_)});
  std::optional<double> taken;
  const TimePoint start = Clock::now();
  const std::string output = io::run_tool(launch, {.on_line = [&](std::string_view line) {
                                            if (line == "hello") taken = milliseconds_since(start);
                                          }});
  if (!taken) throw Failure(Code::internal, "runsc printed " + quote(output));
  return *taken;
}

}  // namespace sandpool::bench
