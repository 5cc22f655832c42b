// The size of the reserve, spare VMMs, and who gets the CPU.
#include <sched.h>

#include <algorithm>

#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

bool yields(pid_t pid) {
  return std::ranges::any_of(names_in(cat("/proc/", pid, "/task")), [](const std::string& thread) {
    return sched_getscheduler(std::stoi(thread)) > SCHED_OTHER;
  });
}

TEST_CASE("the reserve follows demand") {
  Rig rig("limits.shrink_after = '6s'\ntemplates.default = {warm = 1, warm_max = 3}");
  for (int i = 0; i < 4; ++i) rig.client().submit("acquire", {{"wait_ms", 0}});
  CHECK(rig.client().call("stats")["pools"].items().at(0)["warm_target"].number() == 3);
  CHECK(eventually([&] { return rig.daemon().count("warm") + rig.daemon().count("starting") > 1; }));
  CHECK(eventually([&] { return rig.daemon().count("warm_target") == 1 && rig.daemon().count("warm") == 1; }));
  CHECK(rig.daemon().count("refill_ms") > 0);
}

TEST_CASE("the reserve gives way to a leased sandbox that may use up the memory limit") {
  Rig rig("limits.memory = '353M'\ntemplates.default = {warm = 1, spare = 0}");
  rig.start("python3 -uc 'x = b\"x\" * (110 << 20); print(1); input()'", {{"stdin_open", true}});
  CHECK(eventually([&] { return rig.daemon().count("warm_target") + rig.daemon().count("warm") == 0; }));
  const auto listed = [&](const char* field) {
    return rig.client().call("list")["sandboxes"].items().at(0)[field].number();
  };
  CHECK(eventually([&] { return listed("memory_bytes") > 100 * kMiB; }));
  CHECK(listed("cpu_ms") > 0);
  rig.client().release(rig.box());
  CHECK(eventually([&] { return rig.daemon().count("warm") == 1; }));
}

TEST_CASE("an empty pool gives its caller a VMM that was started ahead") {
  if (!require_backend()->starts_ahead()) skip("this back end starts nothing ahead");
  Rig rig("templates.default.warm = 0");
  REQUIRE(eventually([&] { return rig.daemon().machines().size() == 1; }));
  const pid_t spare = rig.daemon().machines().at(0);
  CHECK(rig.output("echo here") == "here\n");
  CHECK(rig.client().call("list")["sandboxes"].items().at(0)["host_pid"].number() == static_cast<uint64_t>(spare));
  CHECK_FALSE(yields(spare));
}

TEST_CASE("refill yields the CPU but not for ever and a waiting caller cuts priming short") {
  require_backend();
  Daemon daemon("templates.default = {warm = 1, max = 1, prime = ['sleep 5', 'sleep 500']}");
  pid_t machine = 0;
  CHECK(eventually([&] {
    for (const pid_t pid : daemon.machines()) machine = pid;
    return machine != 0 && yields(machine);
  }));
  CHECK(eventually([&] { return !yields(machine); }));
  CHECK(daemon.connect().call("run", shell("echo early"))["stdout"].text() == "early\n");
  CHECK(daemon.stop(SIGTERM) == 0);
}

}  // namespace
}  // namespace sandpool::testing
