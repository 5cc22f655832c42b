// What differs between back ends, and what the daemon says of it.
#include <filesystem>

#include "io/process.h"
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

pid_t host_pid(Rig& rig) {
  rig.box();
  return static_cast<pid_t>(rig.client().call("list")["sandboxes"].items().at(0)["host_pid"].number());
}

/// Of the process or thread with that folder in /proc. It is 0 for one that has ended.
unsigned seccomp_filters(const std::string& folder) {
  constexpr std::string_view kField = "\nSeccomp_filters:";
  const std::string status = io::text_or_nothing(folder + "/status");
  const size_t at = status.find(kField);
  return at == std::string::npos ? 0 : std::stoi(status.substr(at + kField.size()));
}

TEST_CASE_METHOD(Rig, "stats say truly whether a clone shares its template's memory") {
  const std::string maps = read_text(cat("/proc/", host_pid(*this), "/maps"));
  bool mapped_privately = false;
  for (const std::string_view line : split(maps, '\n')) {
    if (line.find("/memfd:sandpool-memory") == std::string_view::npos) continue;
    mapped_privately = true;
    CHECK_THAT(std::string(line), Contains(" rw-p "));
  }
  const Value pool = client().call("stats")["pools"].items().at(0);
  CHECK(pool["backend"].text() == require_backend()->name());
  CHECK(pool["shares_memory"].flag() == mapped_privately);
  CHECK(client().call("list")["sandboxes"].items().at(0)["memory_bytes"].number() < 64 * kMiB);
  for (const auto& [command, sign] : {std::pair("stats", "HITS"), {"doctor", "answers at"}}) {
    std::string said;  // line by line, as a tool's result is only the end of its output
    io::run_tool(
        {{"/bin/sh", "-c", R"("$0" "$1" --socket "$2" || true)", program_path("sandpool"), command, daemon().socket()},
         io::inherited_environment()},
        {.on_line = [&](std::string_view line) { said += cat(line, "\n"); }});
    CHECK_THAT(said, Contains(sign));
    CHECK((said.find("is copied for each sandbox") == std::string::npos) == mapped_privately);
  }
}

TEST_CASE_METHOD(Rig, "the process that holds a guest runs under its own seccomp filter") {
  const pid_t pid = host_pid(*this);
  output("true");
  // The jail leaves gVisor to confine itself.
  const unsigned of_jail = has_own_kernel() && client().call("stats")["missing_layers"]["seccomp"].is_nil() ? 1 : 0;
  const unsigned inherited = seccomp_filters(cat("/proc/", daemon().pid()));
  const std::vector<std::string> threads = names_in(cat("/proc/", pid, "/task"));
  REQUIRE(threads.size() > 1);
  unsigned most = 0;
  for (const std::string& thread : threads) {
    const std::string folder = cat("/proc/", pid, "/task/", thread);
    const unsigned filters = seccomp_filters(folder);
    if (filters == 0 && !std::filesystem::exists(folder)) continue;  // it has ended
    // Cloud Hypervisor's first thread only waits for the others.
    const unsigned own = thread == cat(pid) && require_backend()->name() == "cloud-hypervisor" ? 0 : 1;
    INFO(io::text_or_nothing(folder + "/comm"));
    CHECK(filters >= inherited + of_jail + own);
    most = std::max(most, filters);
  }
  // The daemon refuses a VMM without filters by this question, which the jail's filter must not satisfy either.
  CHECK(io::has_own_filter(pid, of_jail));
  CHECK_FALSE(io::has_own_filter(pid, most - inherited));
}

TEST_CASE_METHOD(Rig, "a machine that is killed under a command is reported as lost") {
  const auto command = start("echo up; sleep 500");
  kill(host_pid(*this), SIGKILL);
  const Error error = error_of([&] { client().wait(command); });
  CHECK(error.code == Code::sandbox_lost);
  CHECK(error.may_have_started == true);
  client().release(box());
}

TEST_CASE("a VMM that dies while starting is quoted") {
  const auto real = require_backend();
  const TempFolder folder;
  write_text(folder / "version", real->version());
  write_text(folder / "vmm",
             "#!/bin/sh\n[ \"$1\" = --version -o \"$1\" = -L ] && exec cat \"${0%/*}/version\"\necho 'no can do' >&2; "
             "exit 7\n",
             0755);
  const std::string config = cat(real->name(), ".binary = '", folder / "vmm", "'");
  if (has_own_kernel()) CHECK_THAT(refusal([&] { Daemon jailed(config); }), Contains("is a script"));
  Daemon daemon("jail.enabled = false\n" + config);
  CHECK_THAT(refusal([&] { daemon.connect().acquire(); }),
             Contains("template_failed") && Contains("exited with code 7; its last words: no can do"));
  CHECK(daemon.stop(SIGTERM) == 0);
}

TEST_CASE("each template has its own back end and says which isolation it gives") {
  const auto usual = require_backend();
  const auto other = require_backend(usual->isolation() == "gvisor" ? "qemu" : "gvisor");
  Rig rig(cat("templates.default.warm = 0\ntemplates.other = {warm = 0, backend = '", other->name(), "'}"));
  for (const auto& [name, backend] : {std::pair("default", usual), std::pair("other", other)}) {
    const Value result = rig.client().call("run", shell("dmesg | grep -c gVisor || true", {{"template", name}}));
    CHECK(result["isolation"].text() == backend->isolation());
    CHECK((result["stdout"].text() != "0\n") == (backend->isolation() == "gvisor"));
  }
  const bool emulated = usual->isolation() == "emulated" || other->isolation() == "emulated";
  CHECK(rig.client().call("stats")["isolation"].text() == (emulated ? "emulated" : "gvisor"));
}

TEST_CASE("a guest that gets round its memory limit is destroyed") {
  if (has_own_kernel()) skip("a virtual machine cannot address more than its memory");
  const std::string place =
      GENERATE("os.memfd_create('x')", "os.pipe()[1]; fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, 1 << 20)");
  Rig rig("templates.default = {warm = 0, memory = '128M', disk = '16M'}");
  const std::string program = cat("import fcntl, os, time\nfor _ in range(700): fd = ", place,
                                  "; os.write(fd, b'x' * (1 << 20))\ntime.sleep(60)");
  CHECK_THAT(refusal([&] {
               rig.sh("python3", {{"stdin", program}});
             }),
             Contains("sandbox_lost") && Contains("its limit is 528 MiB"));
}

TEST_CASE("a VMM whose seccomp filters are off builds no template") {
  const std::string name(require_backend()->name());
  const auto real = find_program(name);
  if (!real) skip("this back end's filters are always there");
  const TempFolder folder;
  std::filesystem::create_symlink(*real, folder / "real");
  write_text(folder / "vmm", R"(#!/bin/sh
real=${0%/*}/real
[ "$1" = --version ] && exec "$real" --version
"$real" --help | grep -q -e --no-seccomp && exec "$real" "$@" --no-seccomp
exec "$real" "$@" --seccomp false)",
             0755);
  Daemon daemon(cat("jail.enabled = false\n", name, ".binary = '", folder / "vmm", "'"));
  CHECK_THAT(refusal([&] { daemon.connect().acquire(); }),
             Contains("template_failed") && Contains("no seccomp filter"));
  CHECK(daemon.stop(SIGTERM) == 0);
}

}  // namespace
}  // namespace sandpool::testing
