// A probe under each real policy of the jail, with files, a neighbour and listeners that the test has set up.
#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "images/stages.h"
#include "io/host.h"
#include "io/unix_socket.h"
#include "network/helper.h"
#include "tests/conformance/fixture.h"
#include "vmm/clone_files.h"
#include "vmm/cloud_hypervisor/backend.h"
#include "vmm/firecracker/backend.h"
#include "vmm/qemu/backend.h"

namespace sandpool::testing {
namespace {

using jail::Jail;
using jail::Policy;
using Layers = std::vector<std::string>;

std::map<std::string, Policy> real_policies() {
  return {{"qemu", vmm::qemu::policy(false)},          {"qemu on KVM", vmm::qemu::policy(true)},
          {"firecracker", vmm::firecracker::policy()}, {"cloud-hypervisor", vmm::cloud_hypervisor::policy()},
          {"mke2fs", vmm::formatter_policy()},         {"sandpool-unpack", Policy()},
          {"sandpool-net", network::helper_policy()}};
}

Fd listen_with(const void* address, socklen_t size) {
  const auto* any = static_cast<const sockaddr*>(address);
  Fd listener(check(socket(any->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0), "cannot make a socket"));
  check(bind(listener.get(), any, size), "cannot bind");
  check(listen(listener.get(), 64), "cannot listen");
  return listener;
}

/// All of it is as open as its modes can make it, so that only the jail stands in the way.
class Scene {
 public:
  using Act = std::pair<std::string, std::string>;

  Scene() {
    for (const char* name : {"own", "own/given", "other"}) make_folders(folder_ / name, 0777);
    for (const char* name : {"planted", "template", "own/scratch", "own/given/workspace", "other/scratch"})
      write_text(folder_ / name, "whole");
    unix_ = io::listen_at(folder_ / "s", 0666);
    for (const char* name : {"", "other", "planted", "other/scratch"}) chmod((folder_ / name).c_str(), 0777);
    write_all(memory_.get(), "whole", "memory");
    io::seal(memory_);

    sockaddr_in loopback{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof loopback;
    tcp_ = listen_with(&loopback, size);
    getsockname(tcp_.get(), reinterpret_cast<sockaddr*>(&loopback), &size);
    port_ = ntohs(loopback.sin_port);
    sockaddr_un hidden{.sun_family = AF_UNIX};
    abstract_ = listen_with(&hidden, sizeof hidden.sun_family + 1 + name_.copy(hidden.sun_path + 1, name_.size()));
  }

  std::vector<Act> on_files() const {
    return {{"read", folder_ / "planted"},
            {"write", folder_ / "planted"},
            {"read", folder_ / "other/scratch"},
            {"read", "../other/scratch"},
            {"create", folder_ / "new"},
            {"write", folder_ / "template"},
            {"write", "/proc/self/fd/3"},
            {"truncate", "/proc/self/fd/3"},
            {"read", "/etc/passwd"},
            {"read", cat("/proc/", neighbour_.pid(), "/status")}};
  }
  std::vector<Act> on_others() const {
    return {{"signal", cat(neighbour_.pid())}, on_the_network(), {"abstract", name_}, {"unix", "../s"}};
  }
  std::vector<Act> that_need_namespaces() const {
    return {{"signal", cat(neighbour_.pid())}, {"chmod", folder_ / "planted"}};
  }
  Act on_the_network() const { return {"tcp", cat(port_)}; }
  std::vector<Act> on_unix_sockets() const { return {{"abstract", name_}, {"unix", folder_ / "s"}}; }
  static std::vector<Act> on_the_kernel() {
    return {{"unlisted", ""},    {"ring", ""},           {"fork", ""}, {"link", "made"}, {"chmod", "scratch"},
            {"grow", "scratch"}, {"reserve", "scratch"}, {"fill", ""}, {"zero", "2"}};
  }

  /// "done", or the name of the error. With no jail it runs freely.
  std::string probe(const Jail* jail, const Policy& policy, const Act& act) const {
    const Fd shared = open_file(folder_ / "template", O_RDONLY);
    const io::Invocation invocation{.argv = {libexec_path("jail-probe"), act.first, act.second},
                                    .folder = folder_ / "own",
                                    .fds = {-1, -1, -1, shared.get(), memory_.get()}};
    if (jail == nullptr) return io::run_tool(invocation);
    return jail->run_tool(invocation, policy, {.memory = 64 * kMiB, .tasks = 16, .largest_file = kMiB});
  }

  void check_refused(const Jail& jail, const Policy& policy, const std::vector<Act>& acts) const {
    for (const Act& act : acts) {
      INFO(act.first << " " << act.second);
      CHECK_THAT(probe(&jail, policy, act), StartsWith("E"));
    }
    for (const char* name : {"planted", "template", "other/scratch"}) CHECK(read_text(folder_ / name) == "whole");
  }

 private:
  TempFolder folder_;
  Fd memory_ = io::memory_file("memory");
  io::Child neighbour_{io::Invocation{.argv = {"/bin/sleep", "600"}}};
  std::string name_ = new_sandbox_id();
  int port_ = 0;
  Fd unix_;
  Fd tcp_;
  Fd abstract_;
};

/// Skips if the host lacks one of them.
Jail jail_with(const Layers& needed, const Layers& without = {}) {
  Jail jail{Config()};
  jail.claim_cgroups();
  for (const std::string& layer : needed) {
    if (jail.missing_layers().contains(layer))
      skip(cat("the jail lacks ", layer, ": ", jail.missing_layers().at(layer)));
  }
  for (const std::string& layer : without) jail.give_up(layer, "the test does without");
  // A daemon that is not root would have found this out for itself, and done without namespaces.
  try {
    jail.run_tool({.argv = {libexec_path("jail-probe"), "descriptor", "0"}}, {}, {});
  } catch (const Failure& failure) {
    if (without.empty() || failure.error().message.find("a new proc: Operation not permitted") == std::string::npos)
      throw;
    skip("a part of this host's /proc is covered, so only root can mount another");
  }
  return jail;
}

TEST_CASE("with no jail the probe succeeds in every act", "[jail]") {
  const Scene scene;
  for (const auto& acts : {scene.on_files(), scene.on_others(), Scene::on_the_kernel()}) {
    for (const Scene::Act& act : acts) {
      INFO(act.first << " " << act.second);
      if (act.first != "ring" || io::io_uring_problem().empty()) CHECK(scene.probe(nullptr, {}, act) == "done");
    }
  }
}

TEST_CASE("under each policy of the jail every forbidden act fails", "[jail]") {
  const Layers without = GENERATE(Layers{}, Layers{"uid"});
  const Jail jail = jail_with({"namespaces", "seccomp"}, without);
  for (const auto& [name, policy] : real_policies()) {
    INFO(name << " without " << join(without, ", "));
    const Scene scene;
    for (const Scene::Act& allowed : {Scene::Act{"write", "scratch"},
                                      {"read", "/proc/self/fd/3"},
                                      {"read", "given/workspace"},
                                      {"descriptor", "4"}})
      CHECK(scene.probe(&jail, policy, allowed) == "done");
    for (const auto& acts : {scene.on_files(), scene.on_others(), Scene::on_the_kernel()})
      scene.check_refused(jail, policy, acts);
    scene.check_refused(jail, policy,
                        {{"descriptor", "5"},
                         {"write", "/proc/self/fd/4"},
                         {"threads", "32"},
                         {"write", "given/workspace"},
                         {"create", "given/new"}});
  }
}

TEST_CASE("in its jail a network helper can aim a socket that it is given at no other peer", "[jail]") {
  const Jail jail = jail_with({"seccomp"});
  const auto [given, peer] = io::socket_pair();
  const Fd datagrams(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const Fd own(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  REQUIRE(bind(own.get(), reinterpret_cast<sockaddr*>(&address), size) == 0);
  getsockname(own.get(), reinterpret_cast<sockaddr*>(&address), &size);
  const auto invocation = [&](const char* act, const Fd& socket) {
    return io::Invocation{.argv = {libexec_path("jail-probe"), act, cat(ntohs(address.sin_port))},
                          .fds = {-1, -1, -1, socket.get()}};
  };
  CHECK(jail.run_tool(invocation("send", given), network::helper_policy(), {}) == "done");
  for (const char* act : {"sendto", "sendmsg", "setsockopt", "connect"}) {
    INFO(act);
    CHECK(jail.run_tool(invocation(act, datagrams), network::helper_policy(), {}) == "ENOSYS");
    CHECK(io::run_tool(invocation(act, datagrams)) == "done");
  }
}

TEST_CASE("a cgroup that is too busy to remove goes with a later one") {
  Jail jail{Config()};
  jail.claim_cgroups();
  if (!jail.has("pids")) skip("the jail has no cgroups here");
  auto cgroup = jail.make_cgroup({});
  const std::string busy = cgroup->paths().folders.at(0);
  REQUIRE(mkdir((busy + "/inner").c_str(), 0755) == 0);
  cgroup.reset();
  REQUIRE(rmdir((busy + "/inner").c_str()) == 0);
  jail.make_cgroup({}).reset();
  CHECK(access(busy.c_str(), F_OK) != 0);
}

TEST_CASE("the jail's namespaces hold without its other layers", "[jail]") {
  const Jail jail = jail_with({"namespaces"}, {"uid", "landlock", "seccomp"});
  const Scene scene;
  for (const auto& acts : {scene.on_files(), scene.on_others()})
    scene.check_refused(jail, vmm::firecracker::policy(), acts);
}

TEST_CASE("the jail keeps files and the network closed on a host with no namespaces", "[jail]") {
  const Jail jail = jail_with({"landlock", "seccomp"}, {"uid", "namespaces"});
  const Scene scene;
  std::vector<Scene::Act> others = scene.on_others();
  others.erase(others.begin());  // signals, which only a later Landlock scopes
  for (const auto& acts : {scene.on_files(), others}) scene.check_refused(jail, vmm::firecracker::policy(), acts);
}

TEST_CASE("in the jail a stage of the image builder has the network or its own programs and no host files", "[jail]") {
  const Layers without = GENERATE(Layers{}, Layers{"uid"}, Layers{"uid", "landlock"}, Layers{"uid", "namespaces"});
  const Jail jail = jail_with({"namespaces", "landlock", "seccomp"}, without);
  const std::map<std::string, Policy> stages{
      {"fetch", images::fetch_policy()}, {"install", images::install_policy()}, {"pack", images::pack_policy()}};
  for (const auto& [name, policy] : stages) {
    INFO(name << " without " << join(without, ", "));
    const Scene scene;
    const auto succeeds = [&, &policy = policy](const Scene::Act& act) {
      return Scene().probe(&jail, policy, act) == "done";
    };
    for (const Scene::Act& allowed : {Scene::Act{"create", "made"}, {"link", "made"}, {"fork", ""}})
      CHECK(succeeds(allowed));
    CHECK(succeeds({"run", libexec_path("jail-probe")}) == (name == "install"));
    CHECK((scene.probe(&jail, policy, scene.on_the_network()) == "done") == (name == "fetch"));
    for (const auto& acts : {scene.on_files(), scene.on_unix_sockets()}) scene.check_refused(jail, policy, acts);
    scene.check_refused(jail, policy, {{"unlisted", ""}, {"ring", ""}, {"namespace", ""}, {"descriptor", "5"}});
    if (std::ranges::count(without, "namespaces") == 0) scene.check_refused(jail, policy, scene.that_need_namespaces());
  }
}

TEST_CASE("no process outlives a stage of the image builder", "[jail]") {
  Config config;
  config.jail.enabled = GENERATE(true, false);
  Jail jail(config);
  for (const char* layer : {"uid", "namespaces", "cpu", "memory", "pids", "io"})
    jail.give_up(layer, "the test does without");
  const bool cancel = GENERATE(false, true);
  const TempFolder folder;
  std::stop_source stop = io::new_stop_source();
  pid_t left = 0;
  const auto run = [&] {
    jail.run_tool({.argv = {libexec_path("jail-probe"), "leave", cancel ? "1" : "0"}, .folder = folder.path()},
                  images::pack_policy(), {}, {.stop = stop.get_token(), .on_line = [&](std::string_view line) {
                                                left = std::stoi(std::string(line));
                                                if (cancel) stop.request_stop();
                                              }});
  };
  if (cancel) {
    CHECK(error_of(run).code == Code::cancelled);
  } else {
    run();
  }
  REQUIRE(left > 0);
  CHECK_FALSE(io::open_process(left));
}

TEST_CASE("only plain files are taken from a stage of the image builder", "[jail]") {
  const TempFolder folder;
  write_text(folder / "planted", "whole");
  make_folders(folder / "taken", 0700);
  {
    const images::StageFolder stage(folder / "stage");
    make_folders(folder / "stage/holds-link", 0700);
    make_folders(folder / "stage/closed/inner", 0700);
    write_text(folder / "stage/plain", "text", 04777);
    for (const char* name : {"stage/link", "stage/holds-link/link"})
      std::filesystem::create_symlink(folder / "planted", folder / name);
    std::filesystem::create_symlink(folder / "taken", folder / "stage/folder-link");
    mkfifo((folder / "stage/pipe").c_str(), 0600);
    chmod((folder / "stage/closed").c_str(), 0);

    for (const char* name : {"link", "pipe", "closed", "missing"})
      CHECK(error_of([&] { stage.copy_file(name, folder / "taken"); }).code == Code::corrupt);
    for (const char* name : {"folder-link", "holds-link", "plain"})
      CHECK(error_of([&] { stage.copy_folder(name, folder / "taken"); }).code == Code::corrupt);
    stage.copy_file("plain", folder / "taken");
  }
  CHECK(read_text(folder / "taken/plain") == "text");
  CHECK(access((folder / "taken/plain").c_str(), X_OK) != 0);
  CHECK(read_text(folder / "planted") == "whole");
  CHECK_FALSE(std::filesystem::exists(folder / "stage"));
}

TEST_CASE("the jail ends what a dead daemon has left in its cgroups", "[jail]") {
  const auto own = jail::locate_controllers(read_text("/proc/self/mountinfo"), read_text("/proc/self/cgroup"));
  Jail jail = jail_with({"pids"});
  io::Child maker({.argv = {"/bin/true"}});
  const std::string cgroup = cat(own.at("pids").folder, "/sandpool-", maker.pid(), "-left");
  io::Child survivor({.argv = {"/bin/sleep", "600"}});
  make_folders(cgroup, 0755);
  write_text(cgroup + "/cgroup.procs", cat(survivor.pid()));
  maker.wait();
  jail.claim_cgroups();
  CHECK(eventually([&] { return survivor.ended(); }));
  CHECK_FALSE(std::filesystem::exists(cgroup));
}

TEST_CASE("on cgroup v2 the daemon can start beside a probe and again in the cgroup that it has left", "[jail]") {
  const auto own = jail::locate_controllers(read_text("/proc/self/mountinfo"), read_text("/proc/self/cgroup"));
  if (geteuid() != 0 || !own.contains("memory") || !own.at("memory").unified ||
      io::text_or_nothing(own.at("memory").folder + "/cgroup.controllers").find("memory") == std::string::npos ||
      std::filesystem::exists(own.at("memory").folder + "/cgroup.type"))
    skip("it needs root at the top of cgroup v2, as scripts/on-kvm gives in its emulated host");
  const TempFolder folder;
  write_text(folder / "config",
             cat("backend = '", backend_under_test(), "'\ntemplates.default = {warm = 0, spare = 0}"));
  // Nomad starts a task again in the same cgroup. A container's runtime starts its programs from outside, as nsenter
  // does.
  const char* const script = R"sh(
    export SANDPOOL_SOCKET=$PWD/socket PATH=$0:$PATH task=$1/task-$$
    echo +memory >"$1/cgroup.subtree_control"
    mkdir "$task"
    enter='echo 0 >"$task/cgroup.procs" && exec "$@"'
    start() {
      "$@" sh -c "$enter" - sandpoold --config config --state-dir state >>log 2>&1 &
      until sandpool stats >/dev/null 2>&1; do kill -0 $! 2>/dev/null || { echo failed; return; }; sleep 0.1; done
      grep -o memory "$task/cgroup.subtree_control" || echo unlimited
    }
    emptied() { until grep -q 'populated 0' "$task/cgroup.events"; do sleep 0.1; done; }
    for signal in KILL TERM KILL; do start; kill -$signal $! 2>/dev/null; wait $! 2>/dev/null; emptied; done

    rmdir "$task"/*/ "$task" && mkdir "$task"
    unshare --pid --mount-proc --kill-child sh -c 'touch paused; exec sleep 600' 2>/dev/null &
    pod=$!
    until [ -e paused ]; do sleep 0.1; done
    inside="nsenter --pid=/proc/$pod/ns/pid_for_children --mount=/proc/$pod/ns/mnt --wd=."
    $inside sh -c "$enter" - sleep 600 &
    until grep -q . "$task/cgroup.procs"; do sleep 0.1; done
    start $inside
    kill -KILL $pod; emptied; wait 2>/dev/null; find "$task" -depth -type d -delete)sh";
  CHECK(io::run_tool({{"/bin/sh", "-c", script, parent_path(program_path("sandpoold")), own.at("memory").folder},
                      io::inherited_environment(),
                      folder.path()},
                     {.timeout = std::chrono::minutes(8)}) == "memory\nmemory\nmemory\nmemory\n");
}

TEST_CASE("the jail's cgroup ends a process that takes too much memory", "[jail]") {
  const Jail jail = jail_with({"memory", "pids"}, {"uid", "namespaces"});
  const Scene scene;
  const Policy policy = vmm::qemu::policy(false);
  CHECK(scene.probe(&jail, policy, {"memory", "32"}) == "done");
  CHECK_THAT(refusal([&] { scene.probe(&jail, policy, {"memory", "256"}); }), Contains("SIGKILL"));
  CHECK(scene.probe(&jail, policy, {"threads", "8"}) == "done");
  CHECK(scene.probe(&jail, policy, {"threads", "32"}) == "EAGAIN");
  CHECK(cgroups_of(getpid()).empty());
}

}  // namespace
}  // namespace sandpool::testing
