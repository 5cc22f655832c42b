// SIGHUP, and configured templates that have a service.
#include <csignal>

#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

struct Reloading : Rig {
  Reloading() : Rig("templates.default = {warm = 1, spare = 0}") {}

  Value pool() { return client().call("stats")["pools"].items().at(0); }
  std::string once(const std::string& script, Map more = {}) {
    return client().call("run", shell(script, std::move(more)))["stdout"].text();
  }
};

TEST_CASE_METHOD(Reloading, "a lower memory limit ends no sandbox that is leased") {
  if (has_own_kernel()) skip("a virtual machine stays within its charge");
  const auto holds = [&](uint64_t bytes) { return listing(box())["memory_bytes"].number() > bytes; };
  output("head -c 400M /dev/zero >/one");
  REQUIRE(eventually([&] { return holds(400 * kMiB); }));
  CHECK(reload("limits.memory = '360MiB'\ntemplates.default = {warm = 0, spare = 0}").empty());
  output("sleep 2; head -c 50M /dev/zero >/two");
  REQUIRE(eventually([&] { return holds(450 * kMiB); }));
  CHECK(output("sleep 2; echo here") == "here\n");
}

TEST_CASE_METHOD(Reloading, "a reload applies limits and counts at once and a bad file changes nothing") {
  CHECK(output("echo held") == "held\n");
  CHECK(reload("quota.sandboxes = 1\ntemplates.default = {warm = 2, spare = 0}").empty());
  CHECK_THAT(refusal([&] { client().acquire(); }), Contains("quota_exceeded"));
  CHECK(eventually([&] { return daemon().count("warm") == 2; }));
  CHECK_THAT(daemon().log(), !Contains("trying a sandbox"));

  CHECK_THAT(reload("quota.sandboxes = 9\ntemplates.default.wram = 1"),
             Contains("config.toml:4") && Contains("did you mean 'warm'"));
  CHECK_THAT(reload("quota.sandboxes = 9\nsocket_mode = '0666'"), Contains("socket_mode cannot change"));
  CHECK(eventually([&] { return daemon().log().find("the old one stays in force") != std::string::npos; }));
  CHECK_THAT(refusal([&] { client().acquire(); }), Contains("quota_exceeded"));

  CHECK(reload("templates.other = {warm = 1, spare = 0}").empty());
  CHECK_THAT(refusal([&] { client().acquire(); }), Contains("there is no template 'default'"));
  CHECK(once("echo other", {{"template", "other"}}) == "other\n");
  CHECK(output("echo still held") == "still held\n");
  CHECK(reload("templates.default = {warm = 1, spare = 0}").empty());
  CHECK(once("echo back") == "back\n");
}

TEST_CASE_METHOD(Reloading, "a reloaded template takes over with no gap and only if it works") {
  CHECK(reload("templates.default = {warm = 1, spare = 0, prime = ['echo unfit; false']}").empty());
  REQUIRE(eventually([&] { return pool()["update_failed"].flag(); }));
  CHECK_THAT(pool()["last_failure"].text(), Contains("the new version") && Contains("unfit"));
  CHECK_THAT(daemon().log(), Contains("trying a sandbox"));  // the words that the test above must not find
  CHECK(output("echo old") == "old\n");

  CHECK(reload(R"(
    [templates.default]
    warm = 1
    spare = 0
    warmup = []
    start = "sleep 1; echo new >/version; exec perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalPort => 80, Listen => 9); $SIG{PIPE} = IGNORE; while (1) { $c = $s->accept or next; print $c qq(served); close $c }'"
    ready = 80
  )")
            .empty());
  CHECK(eventually([&] { return once("cat /version") == "new\n"; }, std::chrono::minutes(5)));
  for (int i = 0; i < 2; ++i) CHECK(once("bash -c 'cat </dev/tcp/127.0.0.1/80'") == "served");
  CHECK_FALSE(pool()["update_failed"].flag());
  CHECK(sh("cat /version").exit_code == 1);
}

}  // namespace
}  // namespace sandpool::testing
