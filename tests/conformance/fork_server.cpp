// Sandboxes that are forks of a primed emulator: what they share, the server's renewal, and doing without one.
#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>

#include "io/process.h"
#include "jail/forks/inspection.h"
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

struct Forking : Terminal {
  explicit Forking(const std::string& config = "templates.default = {warm = 0, spare = 0}")
      : Terminal(require_forks(config)) {
    REQUIRE(server()["in_use"].flag());
  }

  static const std::string& require_forks(const std::string& config) {
    if (const std::string why = require_backend()->why_no_forks(); !why.empty()) skip(why);
    if (!forks_under_test()) skip("SANDPOOL_TEST_FORKS is 0");
    return config;
  }

  Value server(size_t pool = 0) { return client().call("stats")["pools"].items().at(pool)["fork_server"]; }
  pid_t server_pid(size_t pool = 0) { return static_cast<pid_t>(server(pool)["host_pid"].number()); }
  pid_t pid_of(const std::string& sandbox) { return static_cast<pid_t>(listing(sandbox)["host_pid"].number()); }
  /// A fork has the emulator where its server has it.
  static std::string layout(pid_t pid) { return read_text(cat("/proc/", pid, "/maps")).substr(0, 12); }
};

/// What tells each of a process's open files from all others, but for those that nobody can write to.
std::set<std::string> writable_files(pid_t pid) {
  std::set<std::string> found;
  const std::string process = cat("/proc/", pid);
  for (const std::string& fd : names_in(process + "/fd")) {
    const std::string path = cat(process, "/fd/", fd);
    const std::string details = read_text(cat(process, "/fdinfo/", fd));
    struct stat file {};
    struct stat link {};
    REQUIRE((stat(path.c_str(), &file) == 0 && lstat(path.c_str(), &link) == 0));
    if (const size_t id = details.find("eventfd-id:"); id != std::string::npos) {
      found.insert(details.substr(id, details.find('\n', id) - id));
    } else if ((link.st_mode & S_IWUSR) != 0 && !S_ISCHR(file.st_mode) &&
               !std::filesystem::read_symlink(path).string().starts_with("anon_inode:")) {
      found.insert(cat(file.st_dev, ":", file.st_ino));
    }
  }
  return found;
}

TEST_CASE_METHOD(Forking, "forks share nothing writable with each other or with their server") {
  const std::string other = client().acquire().sandbox;
  REQUIRE(server()["sandboxes"].number() == 1);
  const std::array pids{server_pid(), pid_of(box()), pid_of(other)};
  CHECK(layout(pids[1]) == layout(pids[0]));
  size_t each = 0;
  std::set<std::string> all;
  for (const pid_t pid : pids) {
    const std::set<std::string> own = writable_files(pid);
    CHECK(own.size() > 5);
    each += own.size();
    all.insert(own.begin(), own.end());
    CHECK_THAT(read_text(cat("/proc/", pid, "/maps")), !Contains("-s ") && !Contains("xs "));
  }
  CHECK(all.size() == each);

  output("echo mine | tee /file /dev/shm/file; sync");
  CHECK(output_in(client().acquire().sandbox, "ls /file /dev/shm/file 2>/dev/null; echo none") == "none\n");
  if (!client().call("stats")["missing_layers"]["namespaces"].is_nil()) return;
  CHECK(std::ranges::count(read_text(cat("/proc/", pids[1], "/mounts")), '\n') == 1);
  for (const char* kind : {"user", "mnt", "pid", "ipc", "uts", "net", "cgroup"}) {
    std::set<std::string> spaces;
    for (const pid_t pid : pids) spaces.insert(std::filesystem::read_symlink(cat("/proc/", pid, "/ns/", kind)));
    CHECK(spaces.size() == 3);
  }
}

TEST_CASE("a clone that lacks a part of its jail is refused") {
  Forking::require_forks("");
  jail::Jail whole{Config()};
  whole.claim_cgroups();
  if (!whole.has("namespaces") || !whole.has("seccomp")) skip("the jail lacks namespaces or seccomp");
  const io::Child server{io::Invocation{.argv = {"/bin/sleep", "600"}}};
  const auto cgroup = whole.make_cgroup({});
  const Fd null = open_file("/dev/null", O_RDWR);
  const std::array given{null.get(), null.get(), null.get()};
  // This one has come through the jailer instead. It has one filter, where a clone also has QEMU's.
  const auto verdict = [&](const jail::Jail& claimed, const jail::Cgroup* joined, std::vector<int> fds) {
    const auto rules = whole.rules_for("/bin/sleep", {});
    const auto process = whole.start({.argv = {"/bin/sleep", "600"}, .fds = std::move(fds)}, rules.get(), {}, joined);
    REQUIRE(eventually([&] { return read_text(cat("/proc/", process->pid(), "/syscall")).starts_with("230 "); }));
    const jail::forks::Inspection inspection(claimed, server.pid());
    return refusal([&] { inspection.require_jailed(process->pid(), *cgroup, given); });
  };
  CHECK_THAT(verdict(whole, cgroup.get(), {-1, -1, -1}), Contains("lacks a seccomp filter"));
  jail::Jail lenient = whole;
  lenient.give_up("seccomp", "so that one filter is enough");
  if (!cgroup->open_member_lists().empty())
    CHECK_THAT(verdict(lenient, nullptr, {-1, -1, -1}), Contains("is not in its cgroup"));
  CHECK_THAT(verdict(lenient, cgroup.get(), {-1, -1, -1, -1}), Contains("has other descriptors"));
  const Pipe foreign = make_pipe();
  CHECK_THAT(verdict(lenient, cgroup.get(), {foreign.read.get(), -1, -1}), Contains("that it was not given"));
  CHECK_THAT(verdict(lenient, cgroup.get(), {-1, -1, -1}), Contains("has files in its root"));
  const io::Child unjailed{io::Invocation{.argv = {"/bin/sleep", "600"}}};
  CHECK_THAT(
      refusal([&] { jail::forks::Inspection(whole, server.pid()).require_jailed(unjailed.pid(), *cgroup, given); }),
      Contains("is not jailed"));
}

TEST_CASE_METHOD(Forking, "a fork is charged only for the memory that it does not share") {
  output("true");
  const uint64_t with_shared = io::usage_of(pid_of(box())).memory;
  CHECK(listing(box())["memory_bytes"].number() < with_shared / 2);
  output("head -c 40M /dev/urandom >/dev/shm/data");
  CHECK(eventually([&] { return listing(box())["memory_bytes"].number() > 40 * kMiB; }));
}

TEST_CASE_METHOD(Forking, "when the fork server dies its clones go on and sandboxes are restored") {
  output("echo kept >/dev/shm/note");
  const std::string first_layout = layout(server_pid());
  kill(server_pid(), SIGKILL);
  REQUIRE(eventually([&] { return !server()["in_use"].flag(); }));
  const std::string restored = client().acquire().sandbox;
  CHECK(layout(pid_of(restored)) != first_layout);
  CHECK(output_in(restored, "echo works") + output("cat /dev/shm/note") == "works\nkept\n");
  for (const char* command : {"stats", "doctor"})
    CHECK_THAT(bash(cat("sandpool ", command)), Contains("restored") && Contains("the fork server has ended"));
  CHECK_THAT(bash("sandpool doctor | grep restored"), Contains("warning"));

  REQUIRE(eventually([&] {
    client().release(client().acquire().sandbox);
    return server()["in_use"].flag();
  }));
  CHECK(layout(pid_of(client().acquire().sandbox)) == layout(server_pid()));
  for (const char* command : {"stats", "doctor"}) CHECK_THAT(bash(cat("sandpool ", command)), Contains("forked"));
}

TEST_CASE("a fork server is renewed while it serves and its clones outlive it") {
  const std::string limit = GENERATE("renew_after_sandboxes = 3", "renew_after = '1s'");
  Forking rig(cat("templates.default = {warm = 0, spare = 0}\nfork_server.", limit));
  const pid_t first = rig.server_pid();
  const std::string first_layout = Forking::layout(first);
  rig.output("echo kept >/dev/shm/note");
  uint64_t made = 1;
  REQUIRE(eventually([&] {
    rig.client().release(rig.client().acquire().sandbox);
    ++made;
    return rig.server_pid() != first;
  }));
  CHECK(rig.server()["sandboxes"].number() == made);  // so none was restored meanwhile
  CHECK(rig.reload("templates.default = {warm = 0, spare = 0}").empty());
  CHECK(Forking::layout(rig.server_pid()) != first_layout);
  CHECK(eventually([&] { return kill(first, 0) < 0; }));
  const std::string saved = rig.client().checkpoint(rig.box()).checkpoint;
  CHECK(rig.output_in(rig.client().acquire({{.checkpoint = saved}}).sandbox, "cat /dev/shm/note") == "kept\n");
}

TEST_CASE("the first fork server is replaced once its template has many machines") {
  Forking rig("templates.default = {warm = 0, spare = 0, max = 70}\nlimits.memory = '1T'");
  const pid_t first = rig.server_pid();
  for (int i = 0; i < 64; ++i) rig.client().acquire();
  REQUIRE(eventually([&] { return rig.server()["servers"].number() == 2; }));
  CHECK(rig.server_pid() != first);
  CHECK(rig.output_in(rig.client().acquire().sandbox, "echo works") == "works\n");
}

TEST_CASE_METHOD(Forking, "a fork's checkpoint has the pages that it inherited and leaves them shared") {
  output("echo mine >/dev/shm/note");
  const auto shared_kib = [&] {
    const std::string maps = read_text(cat("/proc/", pid_of(box()), "/smaps"));
    const std::string_view field = "Shared_Dirty:";
    return std::stoul(maps.substr(maps.find(field, maps.find("memfd:sandpool-memory")) + field.size(), 20));
  };
  const uint64_t before = shared_kib();
  const std::string saved = client().checkpoint(box()).checkpoint;
  CHECK(shared_kib() + 4096 > before);
  CHECK(output_in(client().acquire({{.checkpoint = saved}}).sandbox, "cat /dev/shm/note") == "mine\n");
}

TEST_CASE("a fork's first code takes over the standby interpreter only if a new one would be the same") {
  Forking rig(cat("templates.default = {spare = 0, warm = ", GENERATE(0, 1), "}"));
  // First it says whether its process is older than the request, as a standby's is.
  const auto describe = [&](const std::string& sandbox, protocol::StringMap env = {}) {
    protocol::RunCodeRequest request;
    request.code = cat("last_pid = ", rig.client().read_file(sandbox, "/proc/sys/kernel/ns_last_pid"),
                       "import os, sys\n"
                       "print(os.getpid() <= last_pid, sys._getframe().f_code.co_filename, '/extra' in sys.path)");
    request.env = std::move(env);
    const auto result = rig.client().run_code(sandbox, request);
    CHECK(result.fresh);
    return result.out.data;
  };
  CHECK(describe(rig.client().acquire().sandbox) == "True <code 1> False\n");
  CHECK(describe(rig.client().acquire().sandbox, {{"PYTHONPATH", "/extra"}}) == "False <code 1> True\n");
  const Map in_a_group{
      {"sandbox", rig.client().acquire().sandbox}, {"user", "root:users"}, {"code", "import os; print(os.getgid())"}};
  CHECK(rig.client().call("run_code", in_a_group)["stdout"].text() == "100\n");
  rig.output("mkdir -p /extra $(python3 -m site --user-site); echo /extra >$(python3 -m site --user-site)/extra.pth");
  CHECK(describe(rig.box()) == "False <code 1> True\n");

  const std::string unused = rig.client().acquire().sandbox;
  CHECK(eventually([&] { return rig.output_in(unused, "cat /proc/[0-9]*/comm | grep -c python3; true") == "0\n"; }));
}

TEST_CASE("the fork server runs prime once for all its clones") {
  Forking rig("templates.default = {warm = 1, spare = 0, prime = ['mkdir /once; echo $? >>/primed']}");
  CHECK(rig.output("cat /primed") == "0\n");
  CHECK(rig.output_in(rig.client().acquire().sandbox, "cat /primed") == "0\n");
}

TEST_CASE_METHOD(Forking, "an owner's template has a fork server of its own") {
  output("echo mine >/dev/shm/note");
  client().call("promote", {{"checkpoint", client().checkpoint(box()).checkpoint}, {"template", "own"}, {"warm", 0}});
  CHECK(output_in(client().call("acquire", {{"template", "own"}})["sandbox"].text(), "cat /dev/shm/note") == "mine\n");
  REQUIRE(eventually([&] { return server(1)["in_use"].flag(); }));
  CHECK(server(1)["sandboxes"].number() == 0);  // that caller did not wait for the server
  const std::string own = client().call("acquire", {{"template", "own"}})["sandbox"].text();
  CHECK(output_in(own, "cat /dev/shm/note") == "mine\n");
  CHECK(layout(pid_of(own)) == layout(server_pid(1)));
  CHECK(layout(server_pid(1)) != layout(server_pid(0)));
  const pid_t its_server = server_pid(1);
  client().call("delete_template", {{"template", "own"}});
  CHECK(eventually([&] { return kill(its_server, 0) < 0; }));
  CHECK(output_in(own, "echo still") == "still\n");
}

TEST_CASE_METHOD(Forking, "a template's processes do not run in its fork server") {
  output(
      "name=$(cat /etc/hostname); (while [ $(cat /etc/hostname) = $name ]; do sleep 0.1; done; "
      "cat /etc/hostname >/new; mv /new /seen) >/dev/null 2>&1 &");
  client().call("promote", {{"checkpoint", client().checkpoint(box()).checkpoint}, {"template", "own"}, {"warm", 0}});
  client().call("acquire", {{"template", "own"}});
  REQUIRE(eventually([&] { return server(1)["in_use"].flag(); }));
  const std::string forked = client().call("acquire", {{"template", "own"}})["sandbox"].text();
  CHECK(output_in(forked, "until [ -e /seen ]; do sleep 0.1; done; cat /seen") == forked + "\n");
  client().call("delete_template", {{"template", "own"}});
}

TEST_CASE("turning the fork server off ends the warm forks of one that has died") {
  Forking rig("templates.default = {warm = 1, spare = 0}");
  const std::string first_layout = Forking::layout(rig.server_pid());
  kill(rig.server_pid(), SIGKILL);
  REQUIRE(eventually([&] { return rig.server()["failed"].flag(); }));
  CHECK(rig.reload("templates.default = {warm = 1, spare = 0}\nfork_server.enabled = false").empty());
  CHECK(Forking::layout(rig.pid_of(rig.box())) != first_layout);
}

TEST_CASE("a reload turns the fork server off and on") {
  Forking rig("templates.default = {warm = 1, spare = 0}");
  const pid_t first = rig.server_pid();
  const std::string first_layout = Forking::layout(first);
  CHECK(rig.reload("templates.default = {warm = 1, spare = 0}\nfork_server.enabled = false").empty());
  CHECK(Forking::layout(rig.pid_of(rig.box())) != first_layout);
  CHECK(eventually([&] { return kill(first, 0) < 0; }));
  CHECK(rig.server()["why_not"].text() == "fork_server.enabled is false");
  CHECK(rig.reload("templates.default = {warm = 1, spare = 0}").empty());
  rig.client().acquire();
  CHECK(eventually([&] { return rig.server()["in_use"].flag(); }));
}

TEST_CASE_METHOD(Forking, "the fork server leaves alone code that runs in a promoted template") {
  const auto code = [&](const std::string& sandbox, const std::string& text) {
    return client().submit("run_code", {{"sandbox", sandbox}, {"code", text}});
  };
  const auto running = code(box(),
                            "import os, time; kept = 42; open('/began', 'w')\n"
                            "while not os.path.exists('/go'): time.sleep(0.1)");
  output("until [ -e /began ]; do sleep 0.1; done");
  client().call("promote", {{"checkpoint", client().checkpoint(box()).checkpoint}, {"template", "own"}, {"warm", 0}});
  output("touch /go");
  client().wait(running);
  client().call("acquire", {{"template", "own"}});
  REQUIRE(eventually([&] { return server(1)["in_use"].flag(); }));
  const std::string forked = client().call("acquire", {{"template", "own"}})["sandbox"].text();
  output_in(forked, "touch /go");
  CHECK(client().wait(code(forked, "print(kept)"))["stdout"].text() == "42\n");
  client().call("delete_template", {{"template", "own"}});
}

}  // namespace
}  // namespace sandpool::testing
