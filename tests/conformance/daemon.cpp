// The daemon's own life: its socket, its machines' deaths, and its own.
#include <poll.h>
#include <sys/stat.h>

#include <list>

#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

std::string start_another(const std::string& socket, const std::string& state) {
  return refusal([&] {
    io::run_tool({{program_path("sandpoold"), "--socket", socket, "--state-dir", state}, io::inherited_environment()});
  });
}

TEST_CASE_METHOD(Rig, "the socket is private and belongs to one daemon") {
  struct stat status {};
  REQUIRE(stat(daemon().socket().c_str(), &status) == 0);
  CHECK((status.st_mode & ACCESSPERMS) == 0600);
  const TempFolder other;
  write_text(other / "precious", "data");
  CHECK_THAT(start_another(daemon().socket(), other / "state"), Contains("already listens"));
  CHECK_THAT(start_another(other / "socket", daemon().folder() / "state"), Contains("another daemon uses"));
  CHECK_THAT(start_another(other / "precious", other / "state"), Contains("not a socket"));
  CHECK(read_text(other / "precious") == "data");
  write_text(other / "state/format", "sandpool state 2\n");
  CHECK_THAT(start_another(other / "socket", other / "state"), Contains("upgrade sandpool"));
  CHECK(output("echo undisturbed") == "undisturbed\n");
}

TEST_CASE("the log is structured and warns of emulation") {
  Rig rig("log.format = 'json'\ntemplates.default.warm = 0");
  const bool emulated = rig.client().call("stats")["isolation"].text() == "emulated";
  REQUIRE(rig.daemon().stop(SIGINT) == 0);
  const std::string log = rig.daemon().log();
  CHECK_THAT(log, Contains(R"("level":"info","msg":"template ready","template":"default"})"));
  CHECK((log.find("not a hardware boundary") != std::string::npos) == emulated);
}

TEST_CASE_METHOD(Rig, "a dead warm or spare machine is replaced") {
  const std::vector<pid_t> first = daemon().machines();
  for (const pid_t pid : first) kill(pid, SIGKILL);
  CHECK(eventually([&] { return daemon().count("failures") == first.size(); }));
  REQUIRE(daemon().settle());
  for (const pid_t pid : daemon().machines()) CHECK(std::ranges::count(first, pid) == 0);
  CHECK_THAT(client().call("stats")["pools"].items().at(0)["last_failure"].text(), Contains("SIGKILL"));
  CHECK(client().acquire().warm);
}

TEST_CASE("a frozen machine is given up") {
  Rig rig("limits.agent_timeout = '3s'\ntemplates.default.warm = 0");
  rig.box();
  kill(static_cast<pid_t>(rig.client().call("list")["sandboxes"].items().at(0)["host_pid"].number()), SIGSTOP);
  CHECK_THAT(refusal([&] { rig.sh("true"); }), Contains("sandbox_lost") && Contains("did not answer"));
}

TEST_CASE("SIGTERM lets open requests finish and refuses new ones") {
  Rig rig("limits.drain = '5m'\ntemplates.default = {warm = 1, max = 1}");
  const auto command = rig.start("echo up; cat > /dev/null; exit 5", {{"stdin_open", true}});
  const auto queued = rig.client().submit("acquire");
  rig.client().call("ping");
  kill(rig.daemon().pid(), SIGTERM);
  CHECK(error_of([&] { rig.client().wait(queued); }).code == Code::shutting_down);
  CHECK(error_of([&] { rig.sh("true"); }).code == Code::shutting_down);
  CHECK(error_of([&] { rig.daemon().connect(); }).code == Code::unavailable);
  rig.client().call("send", {{"request", command}, {"eof", true}});
  CHECK(rig.client().wait(command)["exit_code"].number() == 5);
  CHECK(rig.daemon().wait_for_exit() == 0);
}

TEST_CASE("a drain ends at its deadline or at a second signal") {
  const bool second_signal = GENERATE(false, true);
  Rig rig(cat("limits.drain = '", second_signal ? "1h" : "200ms", "'\ntemplates.default.warm = 1"));
  const auto command = rig.start("echo up; sleep 500");
  kill(rig.daemon().pid(), SIGTERM);
  if (second_signal) kill(rig.daemon().pid(), SIGINT);
  CHECK_THAT(refusal([&] { rig.client().wait(command); }), Contains("sandbox_lost") && Contains("shut down"));
  CHECK(rig.daemon().wait_for_exit() == 0);
}

TEST_CASE("connections beyond the limit are told so") {
  Rig rig("limits.connections = 16\ntemplates.default.warm = 0");
  // The daemon learns of a closed connection a moment later.
  const auto alone = [&] { return rig.client().call("stats")["connections"].number() == 1; };
  REQUIRE(eventually(alone));
  std::list<RawClient> others;
  while (others.size() < 15) others.emplace_back(rig.daemon());
  CHECK(error_of([&] { rig.daemon().connect().call("ping"); }).code == Code::overloaded);
  others.clear();
  CHECK(eventually(alone));
}

}  // namespace
}  // namespace sandpool::testing
