// The limits on all sandboxes together, and what one request can do to the others.
#include <dlfcn.h>
#include <sys/resource.h>

#include <thread>

#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

uint64_t memory_of_all(Client& client) {
  uint64_t total = 0;
  const Value listed = client.call("list");
  for (const Value& one : listed["sandboxes"].items()) total += one["memory_bytes"].number();
  return total;
}

TEST_CASE("sandboxes cannot grow beyond the memory limit and callers wait for it") {
  Rig rig("limits.memory = '720MiB'\ntemplates.default = {warm = 1, spare = 0}");
  Client& client = rig.client();
  const std::vector<std::string> leased{rig.box(), client.acquire().sandbox};
  const std::string saved = client.checkpoint(rig.box()).checkpoint;
  const auto waits = Contains("within 300ms; wait longer, release one, or raise limits.memory");
  CHECK_THAT(refusal([&] { client.acquire({{.wait = Millis(300)}}); }), waits);
  CHECK_THAT(refusal([&] { client.acquire({{.checkpoint = saved, .wait = Millis(300)}}); }), waits);
  CHECK_THAT(refusal([&] { rig.call("fork", {{"wait_ms", 300}}); }), waits);
  CHECK_THAT(refusal([&] { rig.call("fork", {{"count", 2}}); }), Contains("too_large") && Contains("limits.memory"));

  for (const std::string& one : leased) {  // nearly all that a guest leaves to its programs
    client.call("spawn", {{"sandbox", one}, {"argv", Array{"python3", "-c", "x = b'x' * (130 << 20); input()"}}});
  }
  REQUIRE(eventually([&] { return memory_of_all(client) > 260 * kMiB; }));
  CHECK(memory_of_all(client) <= 720 * kMiB);

  const auto waiting = client.submit("run", shell("echo served"));
  client.restore(rig.box(), saved);  // which needs no more than the sandbox has
  CHECK_FALSE(client.done(waiting));
  client.release(rig.box());
  CHECK(client.wait(waiting)["stdout"].text() == "served\n");
}

TEST_CASE("health says why a template that is built can give no sandbox") {
  Terminal rig("templates.default = {warm = 0, spare = 0}");
  const auto health = [&] { return rig.bash("sandpool health; echo $?"); };
  const auto reload = [&](const std::string& config, const std::string& said) {
    REQUIRE(rig.reload(config).empty());
    REQUIRE(eventually([&] { return health().find(said) != std::string::npos; }));
  };
  // It passes in the build's own trial, which has that host name.
  reload("templates.default = {warm = 1, spare = 0, after_copy = 'echo nope; [ $(hostname) = sandpool ]'}", "nope");
  CHECK_THAT(health(), Contains("its sandboxes fail to start") && Contains("\n1\n"));
  CHECK_THAT(rig.bash("sandpool run --wait 100ms true"), Contains("fail to start") && !Contains("release one"));

  reload("templates.default = {warm = 0, spare = 0}", "ready\n0\n");
  reload("limits.memory = '200MiB'\ntemplates.default = {warm = 0, spare = 0, prime = [':']}", "needs 352 MiB");
  CHECK_THAT(health(), Contains("raise limits.memory") && Contains("\n1\n"));
  CHECK(eventually([&] { return rig.daemon().log().find("raise limits.memory") != std::string::npos; }));
}

TEST_CASE("files that a sandbox keeps in the host's memory count towards the memory limit") {
  if (has_own_kernel()) skip("this back end keeps files on the host's disk");
  Rig rig("limits.memory = '720MiB'\ntemplates.default.warm = 0");
  const std::string neighbour = rig.client().acquire().sandbox;
  CHECK_THAT(refusal([&] { rig.sh("head -c 900M /dev/zero >/file; sleep 60"); }),
             Contains("sandbox_lost") && Contains("limits.memory"));
  CHECK(rig.output_in(neighbour, "echo here") == "here\n");
}

TEST_CASE("of two forks that compete for room one goes first") {
  Rig rig("templates.default = {warm = 0, spare = 0, max = 5}\nproxy_uids = [" + cat(geteuid()) + "]");
  std::vector<Client> owners;
  std::vector<std::string> originals;
  for (const char* tenant : {"ann", "bob"}) {
    owners.push_back(rig.daemon().connect());
    owners.back().set_tenant(tenant);
    originals.push_back(owners.back().acquire().sandbox);
  }
  // The room comes free a place at a time, and owners take turns.
  std::vector<std::string> in_the_way(3);
  for (std::string& one : in_the_way) one = rig.client().acquire().sandbox;
  std::vector<Client::RequestId> forks;
  for (const size_t i : {0, 1}) {
    forks.push_back(owners[i].submit("fork", {{"sandbox", originals[i]}, {"count", 3}, {"wait_ms", 100'000}}));
    owners[i].call("ping");
    REQUIRE(eventually([&] { return rig.daemon().count("waiting") == 3 * (i + 1); }));
  }
  for (const std::string& one : in_the_way) rig.client().release(one);
  for (const size_t i : {0, 1}) {
    const Value copies = owners[i].wait(forks[i])["sandboxes"];
    CHECK(copies.items().size() == 3);
    for (const Value& copy : copies.items()) owners[i].release(copy.text());
  }
}

TEST_CASE_METHOD(Rig, "a drain refuses an acquire though the pool is warm") {
  client().call("drain");
  CHECK(error_of([&] { client().acquire(); }).code == Code::shutting_down);
  CHECK(daemon().count("warm") == 1);
  client().call("drain", {{"undo", true}});
  CHECK(client().acquire().warm);
}

TEST_CASE_METHOD(Rig, "the time of an acquire covers the whole request") {
  const auto times = [&] { return client().call("stats")["pools"].items().at(0); };
  const std::string saved = client().checkpoint(box()).checkpoint;
  REQUIRE(daemon().settle(1));
  const auto earlier = submit("exec", shell("sleep 0.5"));
  CHECK(client().call("acquire", {{"after", earlier}})["warm"].flag());
  CHECK(times()["acquire_us"]["max"].number() >= 400'000);  // no machine sleeps faster
  client().acquire({{.checkpoint = saved}});
  client().call("run", shell("true"));
  CHECK(times()["acquire_us"]["count"].number() == 4);
}

TEST_CASE_METHOD(Rig, "a request for which the daemon has no memory ends alone") {
  if (dlsym(RTLD_DEFAULT, "__asan_init") != nullptr) skip("the sanitizers end a program whose allocation fails");
  const auto neighbour = start("echo; exec cat", {{"stdin_open", true}});
  REQUIRE(daemon().settle(1));
  const std::string status = read_text(cat("/proc/", daemon().pid(), "/status"));
  rlimit usual{};
  REQUIRE(prlimit(daemon().pid(), RLIMIT_DATA, nullptr, &usual) == 0);
  const rlimit tight{std::stoull(status.substr(status.find("VmData:") + 7)) * kKiB + 10 * kMiB, usual.rlim_max};
  REQUIRE(prlimit(daemon().pid(), RLIMIT_DATA, &tight, nullptr) == 0);
  const std::string why = refusal([&] {
    sh("head -c 7M /dev/zero; head -c 7M /dev/zero >&2", {{"max_output", protocol::kLargestMaxOutput}});
  });
  prlimit(daemon().pid(), RLIMIT_DATA, &usual, nullptr);
  CHECK_THAT(why, Contains("overloaded") && Contains("no memory left"));
  client().call("send", {{"request", neighbour}, {"eof", true}});
  CHECK(client().wait(neighbour)["exit_code"].number() == 0);
}

}  // namespace
}  // namespace sandpool::testing
