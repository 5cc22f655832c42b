#include "tests/conformance/fixture.h"

#include <dlfcn.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <fstream>

#include "io/host.h"
#include "io/unix_socket.h"

namespace sandpool::testing {
namespace {

/// The process that a pidfd stands for, or 0 for another kind of descriptor.
pid_t watched_through(pid_t watcher, const std::string& fd) {
  std::ifstream info(cat("/proc/", watcher, "/fdinfo/", fd));
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("Pid:")) return std::stoi(line.substr(4));
  }
  return 0;
}

std::set<pid_t> watched_by(pid_t watcher) {
  std::set<pid_t> watched;
  for (const std::string& fd : names_in(cat("/proc/", watcher, "/fdinfo")))
    watched.insert(watched_through(watcher, fd));
  return watched;
}

}  // namespace

std::shared_ptr<const vmm::Backend> require_backend(const std::string& name) {
  try {
    return vmm::choose_backend({}, name).backend;
  } catch (const Failure& failure) {
    skip(failure.what());
  }
}

bool has_own_kernel() { return require_backend()->isolation() != "gvisor"; }

std::vector<std::string> cgroups_of(pid_t maker) {
  std::vector<std::string> found;
  for (const auto& [layer, own] :
       jail::locate_controllers(read_text("/proc/self/mountinfo"), read_text("/proc/self/cgroup"))) {
    for (const std::string& name : names_in(own.folder)) {
      if (name.starts_with(cat("sandpool-", maker, "-"))) found.push_back(cat(own.folder, "/", name));
    }
  }
  return found;
}

Map shell(const std::string& script, Map more) {
  more.emplace_back("argv", Array{"sh", "-c", script});
  return more;
}

std::string code_of(const Value& reply) { return reply["error"].is_nil() ? "ok" : reply["error"]["code"].text(); }

Rig::Rig(const std::string& config, std::vector<std::string> options) {
  require_backend();
  daemon_.emplace(config, std::move(options));
  const bool filled = daemon().settle();
  INFO(daemon().log());
  REQUIRE(filled);
  first_pid_ = daemon().pid();
  await_machines();
  first_descriptors_ = descriptors();
  client_ = daemon().connect();
  first_supervisor_ = supervisor();
}

Rig::~Rig() {
  try {
    check_for_leaks();
  } catch (const std::exception& exception) {
    FAIL_CHECK("the leak check failed: " << exception.what());
  }
}

/// Counted from the far side of a connection of its own, once every other has gone. The pidfds of live machines are
/// left out, as a spare gets its second one at a moment that nothing shows.
std::vector<std::string> Rig::descriptors() {
  Client probe = daemon().connect();
  CHECK(eventually([&] { return probe.call("stats")["connections"].number() == 1; }));
  std::vector<std::string> files;
  const std::string folder = cat("/proc/", daemon().pid(), "/fd/");
  const std::vector<pid_t> machines = daemon().machines();
  for (const std::string& name : names_in(folder)) {
    if (std::ranges::count(machines, watched_through(daemon().pid(), name)) > 0) continue;
    std::error_code closed;
    files.push_back(std::filesystem::read_symlink(folder + name, closed));
  }
  std::ranges::sort(files);
  return files;
}

/// Waits until the processes are exactly the warm and the spare ones, and the daemon has launched each.
size_t Rig::await_machines() {
  size_t expected = 0;
  const Value stats = daemon().connect().call("stats");
  for (const Value& pool : stats["pools"].items()) expected += pool["warm"].number() + pool["spare"].number();
  CHECK(eventually([&] {
    const std::vector<pid_t> machines = daemon().machines();
    return machines.size() == expected &&
           std::ranges::includes(watched_by(daemon().pid()), std::set(machines.begin(), machines.end()));
  }));
  return expected;
}

void Rig::check_for_leaks() {
  client_.reset();
  if (daemon().running()) {
    for (Client owner = daemon().connect(); const auto& one : owner.checkpoints())
      owner.call("delete_checkpoint", {{"checkpoint", one.checkpoint}});
    if (!daemon().settle()) FAIL_CHECK("the pool does not come to rest:\n" << daemon().log());
    const size_t machines = await_machines();
    CHECK(
        eventually([&] { return daemon().machine_folders().size() == machines; }));  // stats omit a deleted template's
    const auto has_no_more = [&] { return descriptors().size() <= first_descriptors_.size(); };
    if (daemon().pid() == first_pid_ && !eventually(has_no_more, std::chrono::seconds(10)))
      FAIL_CHECK("the daemon had " << join(first_descriptors_, " ") << "\nand now has " << join(descriptors(), " "));
    const int exit_code = daemon().stop(SIGTERM);  // the sanitizers report leaked memory here
    INFO(daemon().log());
    CHECK(exit_code == 0);
  }
  CHECK(daemon().machines().empty());
  CHECK(daemon().machine_folders().empty());
  CHECK(cgroups_of(first_pid_).empty());
  CHECK(cgroups_of(first_supervisor_).empty());
  CHECK(access(daemon().socket().c_str(), F_OK) != 0);
}

const std::string& Rig::box() {
  if (box_.empty()) box_ = client().acquire().sandbox;
  return box_;
}

Client::RequestId Rig::submit(std::string_view op, Map arguments, Client::OnOutput on_output) {
  arguments.emplace_back("sandbox", box());
  return client().submit(op, std::move(arguments), std::move(on_output));
}

ExecResult Rig::sh(const std::string& script, Map more) {
  return protocol::from_result<ExecResult>(call("exec", shell(script, std::move(more))));
}

std::string Rig::output(const std::string& script, Map more) {
  const ExecResult result = sh(script, std::move(more));
  INFO(script << ": " << result.err.data);
  REQUIRE(result.exit_code == 0);
  return result.out.data;
}

ExecResult Rig::sh_in(const std::string& sandbox, const std::string& script) {
  return protocol::from_result<ExecResult>(client().call("exec", shell(script, {{"sandbox", sandbox}})));
}

std::string Rig::output_in(const std::string& sandbox, const std::string& script) {
  const auto result = protocol::from_result<ExecResult>(client().call("exec", shell(script, {{"sandbox", sandbox}})));
  INFO(script << ": " << result.err.data);
  REQUIRE(result.exit_code == 0);
  return result.out.data;
}

Value Rig::listing(const std::string& sandbox) {
  const Value all = client().call("list");
  for (const Value& one : all["sandboxes"].items()) {
    if (one["sandbox"].text() == sandbox) return one;
  }
  return {};
}

void Rig::restart(int signal, const std::function<void()>& meanwhile) {
  if (daemon().running()) {
    const int exit_code = daemon().stop(signal);
    INFO(daemon().log());
    CHECK(exit_code == (signal == SIGKILL ? 128 + SIGKILL : 0));
  }
  meanwhile();
  daemon().start();
  client_ = daemon().connect();
  box_.clear();
}

std::string Rig::reload(const std::string& config) {
  const uint64_t before = client().call("stats")["reloads"].number();
  daemon().configure(config);
  kill(daemon().pid(), SIGHUP);
  REQUIRE(eventually([&] { return client().call("stats")["reloads"].number() > before; }));
  const Value failure = client().call("stats")["reload_failure"];
  return failure.is_nil() ? "" : failure.text();
}

Client::RequestId Rig::start(const std::string& script, Map more) {
  more.emplace_back("stream", true);
  const auto printed = std::make_shared<bool>(false);
  const auto id =
      submit("exec", shell(script, std::move(more)), [printed](auto /*event*/, auto /*data*/) { *printed = true; });
  client().wait_until([&] { return *printed || client().done(id); });
  return id;
}

// Freed memory is held back by the address sanitizer, so a bound on it says nothing there.
void Rig::check_memory_below(uint64_t limit) {
  const uint64_t peak = daemon().peak_memory();
  if (dlsym(RTLD_DEFAULT, "__asan_init") != nullptr) {
    WARN("memory is not measured under the sanitizers: " << peak << " against " << limit);
  } else {
    CHECK(peak < limit);
  }
}

std::string Terminal::bash(const std::string& script) {
  const io::Invocation invocation{
      {"/bin/bash", "-c", cat("export PATH=\"$0:$PATH\" SANDPOOL_SOCKET=$1 SOURCE=$2; ", script, "\ntrue"),
       parent_path(program_path("sandpool")), daemon().socket(), SANDPOOL_SOURCE},
      io::inherited_environment(),
      work.path()};
  return io::run_tool(invocation, {std::chrono::minutes(9)});
}

RawClient::RawClient(const Daemon& daemon) : socket_(io::connect_to(daemon.socket(), std::chrono::seconds(10))) {}

void RawClient::write(std::string_view bytes) {
  while (!bytes.empty())
    bytes.remove_prefix(check(::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL), "cannot send"));
}

void RawClient::send(const Map& frame) {
  std::string bytes;
  protocol::append_frame(bytes, frame);
  write(bytes);
}

void RawClient::half_close() { shutdown(socket_.get(), SHUT_WR); }

Value RawClient::receive() {
  std::string buffer(64 * kKiB, '\0');
  while (true) {
    if (auto frame = frames_.next()) return std::move(frame->value());
    pollfd readable{socket_.get(), POLLIN, 0};
    if (poll(&readable, 1, 120'000) != 1) FAIL("the daemon does not answer");
    const ssize_t got = read(socket_.get(), buffer.data(), buffer.size());
    if (got <= 0) return {};
    frames_.feed({buffer.data(), static_cast<size_t>(got)});
  }
}

Value RawClient::reply_to(uint64_t id) {
  while (!replies_.contains(id)) {
    const Value frame = receive();
    if (frame["event"].is_nil()) replies_[frame["id"].number()] = frame;
  }
  return replies_.extract(id).mapped();
}

}  // namespace sandpool::testing
