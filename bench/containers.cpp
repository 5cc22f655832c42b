#include <unistd.h>

#include <nlohmann/json.hpp>

#include "bench/peers.h"
#include "images/debian.h"

namespace sandpool::bench {
namespace {

const protocol::Strings kWaitThenEcho{"/bin/sh", "-c", "echo ready; read go; /bin/echo hello"};

std::string require_program(const std::string& name) {
  const auto path = find_program(name);
  if (!path) throw Failure(Code::unsupported, name + " is not installed");
  return *path;
}

double time_to_line(const io::Invocation& invocation, const std::string& expected) {
  double taken = 0;
  const TimePoint start = Clock::now();
  const std::string output = io::run_tool(invocation, {.on_line = [&](std::string_view line) {
                                            if (line == expected) taken = milliseconds_since(start);
                                          }});
  require(taken > 0, cat(invocation.argv[0], " printed ", quote(output)));
  return taken;
}

}  // namespace

Containers::Containers() {
  const images::CacheEntry image = images::ensure_image(Config(), {}, {});
  io::run_tool({.argv = {require_program("fsck.erofs"), "--extract=root", images::spec_for(image, {}).root},
                .folder = folder_.path()},
               {std::chrono::minutes(5)});
  sync();  // or the write-back would compete with what is measured
}

void Containers::write_bundle(const protocol::Strings& argv) {
  nlohmann::json bundle = nlohmann::json::parse(R"({
    "ociVersion": "1.0.0",
    "process": {"user": {"uid": 0, "gid": 0}, "env": ["PATH=/usr/bin:/bin"], "cwd": "/"},
    "root": {"path": "root", "readonly": true},
    "mounts": [{"destination": "/proc", "type": "proc", "source": "proc"}],
    "linux": {"namespaces": [{"type": "pid"}, {"type": "ipc"}, {"type": "uts"}, {"type": "mount"}, {"type": "network"}]}
  })");
  bundle["process"]["args"] = argv;
  write_text(folder_ / "config.json", bundle.dump());
}

io::Invocation Containers::runsc(const protocol::Strings& arguments) {
  io::Invocation invocation{
      .argv = {require_program("runsc"), "--root", folder_ / "runsc", "--network=none", "--ignore-cgroups"},
      .env = io::inherited_environment(),
      .folder = folder_.path()};
  if (geteuid() != 0) invocation.argv.emplace_back("--rootless");
  invocation.argv.insert(invocation.argv.end(), arguments.begin(), arguments.end());
  return invocation;
}

double Containers::runsc_run(const Job& job) {
  write_bundle(job.argv);
  return run_bundle(job);
}

double Containers::run_bundle(const Job& job) {
  return time_to_line(runsc({"run", cat("bench-", ++containers_)}), job.line);
}

void Containers::checkpoint() {
  const Pipe input = make_pipe();
  Pipe output = make_pipe();
  io::Invocation invocation = runsc({"run", "original"});
  invocation.fds = {input.read.get(), output.write.get(), output.write.get()};
  const io::Child original(invocation);
  output.write.reset();
  char first = 0;
  require(read(output.read.get(), &first, 1) == 1, "runsc ended before its checkpoint");
  rest(Millis(200));
  make_folders(folder_ / "image", 0700);
  io::run_tool(runsc({"checkpoint", "--image-path", "image", "original"}));
}

double Containers::runsc_restore() {
  require(geteuid() == 0, "runsc restores only for root");
  write_bundle(kWaitThenEcho);
  if (!std::exchange(checkpointed_, true)) checkpoint();
  Pipe input = make_pipe();
  write_all(input.write.get(), "\n", "a pipe");
  io::Invocation invocation = runsc({"restore", "--image-path", "image", cat("bench-", ++containers_)});
  invocation.fds[0] = input.read.get();
  return time_to_line(invocation, kEcho.line);
}

double Containers::bubblewrap(const Job& job) {
  io::Invocation invocation{
      .argv = {require_program("bwrap"), "--ro-bind", "root", "/", "--proc", "/proc", "--unshare-all", "--"},
      .folder = folder_.path()};
  invocation.argv.insert(invocation.argv.end(), job.argv.begin(), job.argv.end());
  return time_to_line(invocation, job.line);
}

}  // namespace sandpool::bench
