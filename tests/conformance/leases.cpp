// Acquiring and releasing, the queue, and what makes each clone a machine of its own.
#include <unistd.h>

#include <thread>

#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

std::string stdout_of(Client& client, const Value& sandbox, const std::string& script) {
  return client.call("exec", shell(script, {{"sandbox", sandbox}}))["stdout"].text();
}

size_t listed(Client& client, Map arguments = {}) {
  return client.call("list", std::move(arguments))["sandboxes"].items().size();
}

TEST_CASE_METHOD(Rig, "the settings of a caller apply to a warm sandbox") {
  const Value box = client().call("acquire", {{"env", Map{{"MODE", "fast"}, {"B", "lease"}}}, {"cwd", "/usr"}});
  CHECK(box["warm"].flag());
  CHECK((box["isolation"] == client().call("stats")["isolation"]));
  CHECK(daemon().count("hits") == 1);
  CHECK(daemon().count("leased") == 1);
  const Map own{{"sandbox", box["sandbox"]}, {"env", Map{{"B", "exec"}}}, {"cwd", "lib"}};
  CHECK(client().call("exec", shell("echo $MODE $B $PWD", own))["stdout"].text() == "fast exec /usr/lib\n");
  CHECK(client().call("stat", {{"sandbox", box["sandbox"]}, {"path", "bin"}})["type"].text() == "dir");
}

TEST_CASE_METHOD(Rig, "the processor has what common libraries assume") {
  CHECK_THAT(output("/lib64/ld-linux-x86-64.so.2 --help"), Contains("x86-64-v2 (supported"));
  const std::string facts = output("cat /proc/cpuinfo");
  if (facts.find("QEMU Virtual CPU") != std::string::npos) CHECK_THAT(facts, Contains(" 3dnow "));
}

TEST_CASE("clones share no randomness or identity or files") {
  Rig rig("templates.default.warm = 3");
  std::set<std::string> seen;
  for (int i = 0; i < 3; ++i) {
    const Value box = rig.client().call("acquire")["sandbox"];
    const std::string facts =
        stdout_of(rig.client(), box,
                  "ls /tmp; od -An -tx8 -N16 /dev/urandom; python3 -c 'import random; print(random.random())';"
                  "hostname; cat /etc/machine-id /proc/sys/kernel/random/boot_id; touch /tmp/mine");
    CHECK_THAT(facts, Contains(box.text()) && !Contains("mine"));
    for (const std::string_view line : split(trim(facts), '\n')) seen.emplace(line);
  }
  CHECK(seen.size() == 15);
}

TEST_CASE("a clone has the right time and a clean disk after an earlier tenant") {
  Rig rig("templates.default = {warm = 0, max = 1}");
  const Value earlier = rig.client().call(
      "run", shell("date -s 2001-01-01 >/dev/null; echo x > /etc/passwd; echo x > /dev/vda; sync; cat /etc/passwd"));
  REQUIRE(earlier["stdout"].text() == "x\n");
  const auto seconds = [] { return std::chrono::system_clock::to_time_t(std::chrono::system_clock::now()); };
  const time_t before = seconds();
  const time_t guest = std::stoll(rig.output("grep -q ^root: /etc/passwd && date +%s"));
  CHECK(guest >= before - 1);
  CHECK(guest <= seconds() + 1);
  CHECK(rig.daemon().count("misses") == 2);
}

TEST_CASE("callers queue in order up to a cap and a deadline") {
  Rig rig("limits.queue = 3\ntemplates.default = {warm = 1, max = 1}");
  Client& client = rig.client();
  const std::string held = rig.box();
  CHECK_THAT(refusal([&] { client.call("acquire", {{"wait_ms", 20}}); }), Contains("timeout") && Contains("1 leased"));
  const auto cancelled = client.submit("acquire");
  const auto first = client.submit("acquire");
  const auto second = client.submit("acquire");
  CHECK(error_of([&] { client.call("acquire"); }).code == Code::overloaded);
  client.call("cancel", {{"request", cancelled}});
  CHECK(error_of([&] { client.wait(cancelled); }).code == Code::cancelled);
  CHECK(rig.daemon().count("waiting") == 2);

  client.release(held);
  const Value next = client.wait(first);
  CHECK_FALSE(next["warm"].flag());
  CHECK_FALSE(client.done(second));
  client.release(next["sandbox"].text());
  CHECK(client.wait(second)["sandbox"].text() != held);
  CHECK_THAT(refusal([&] { rig.sh("true"); }), Contains("not_found") && Contains("was released"));
}

TEST_CASE_METHOD(Rig, "a sandbox ends with its connection unless it is detached") {
  Value detached;
  {
    Client other = daemon().connect();
    other.call("acquire");
    detached = other.call("acquire", {{"detached", true}, {"labels", Map{{"job", "7"}, {"team", "a"}}}})["sandbox"];
    CHECK(listed(client()) == 2);
    CHECK(listed(client(), {{"labels", Map{{"job", "7"}}}}) == 1);
    CHECK(listed(client(), {{"labels", Map{{"job", "8"}}}}) == 0);
  }
  CHECK(eventually([&] { return listed(client()) == 1; }));
  CHECK(stdout_of(client(), detached, "echo here") == "here\n");
  RawClient(daemon()).send({{"id", 1}, {"op", "release"}, {"sandbox", detached}});
  CHECK(eventually([&] { return listed(client()) == 0; }));
}

TEST_CASE_METHOD(Rig, "a time to live ends a sandbox and can be extended") {
  const Value extended = client().call("acquire", {{"ttl_ms", 2000}})["sandbox"];
  client().call("set_ttl", {{"sandbox", extended}, {"ttl_ms", 3'600'000}});
  const auto sleeper = start("echo up; sleep 500");
  call("set_ttl", {{"ttl_ms", 2100}});
  CHECK_THAT(refusal([&] { client().wait(sleeper); }), Contains("sandbox_lost") && Contains("time to live"));
  CHECK_THAT(refusal([&] { sh("true"); }), Contains("not_found") && Contains("time to live"));
  CHECK(stdout_of(client(), extended, "echo here") == "here\n");
}

TEST_CASE("an idempotency key gives the same sandbox again") {
  Rig rig("templates.default = {warm = 0, max = 1}");
  const Map terms{{"idempotency_key", "k"}};
  Value box;
  {
    Client first = rig.daemon().connect();
    const auto early = first.submit("acquire", terms);
    box = first.call("acquire", terms)["sandbox"];
    CHECK((first.wait(early)["sandbox"] == box));
    CHECK((rig.client().call("acquire", terms)["sandbox"] == box));
  }
  CHECK(stdout_of(rig.client(), box, "echo here") == "here\n");
  CHECK(error_of([&] {
          rig.client().call("acquire", {{"idempotency_key", "k"}, {"cwd", "/tmp"}});
        }).code == Code::conflict);
  CHECK(error_of([&] { rig.client().call("run", shell("true", terms)); }).code == Code::conflict);
}

TEST_CASE("a retry that waited on a new connection keeps the sandbox when the first connection closes") {
  Rig rig("templates.default = {warm = 0, max = 1}");
  const std::string only = rig.box();
  std::optional<RawClient> first(rig.daemon());
  first->send({{"id", 1}, {"op", "acquire"}, {"idempotency_key", "k"}});
  REQUIRE(eventually([&] { return rig.daemon().count("waiting") == 1; }));
  const auto retry = rig.client().submit("acquire", {{"idempotency_key", "k"}});
  rig.client().release(only);
  const Value box = rig.client().wait(retry)["sandbox"];
  CHECK(code_of(first->reply_to(1)) == "ok");

  const auto connections = [&] { return rig.client().call("stats")["connections"].number(); };
  const uint64_t before = connections();
  first.reset();
  REQUIRE(eventually([&] { return connections() < before; }));
  CHECK(stdout_of(rig.client(), box, "echo alive") == "alive\n");
}

TEST_CASE("a drain lets a retry have its sandbox, or join the try that waits for one") {
  Rig rig(cat("proxy_uids = [", getuid(), "]\ntemplates.default = {warm = 0, max = 1}"));
  const Map held{{"idempotency_key", "held"}};
  const Value box = rig.client().call("acquire", held)["sandbox"];
  RawClient first(rig.daemon());
  first.send({{"id", 1}, {"op", "acquire"}, {"idempotency_key", "queued"}});
  REQUIRE(eventually([&] { return rig.daemon().count("waiting") == 1; }));
  rig.client().call("drain");
  CHECK((rig.client().call("acquire", held)["sandbox"] == box));
  for (const char* key : {"held", "queued"}) {
    const Map of_another{{"idempotency_key", key}, {"tenant", "other"}, {"wait_ms", 0}};
    CHECK(error_of([&] { rig.client().call("acquire", of_another); }).code == Code::shutting_down);
  }
  const auto retry = rig.client().submit("acquire", {{"idempotency_key", "queued"}});
  rig.client().release(box.text());
  CHECK((rig.client().wait(retry)["sandbox"] == first.reply_to(1)["result"]["sandbox"]));
  CHECK(error_of([&] { rig.client().call("acquire", held); }).code == Code::shutting_down);
}

TEST_CASE("a tenant sees only its own sandboxes") {
  Rig rig(cat("proxy_uids = [", getuid(), "]\ntemplates.default.warm = 1"));
  const Value box = rig.client().call("acquire", {{"tenant", "a"}, {"idempotency_key", "k"}})["sandbox"];
  CHECK(listed(rig.client(), {{"tenant", "a"}}) == 1);
  CHECK(listed(rig.client(), {{"tenant", "b"}}) == 0);
  CHECK(error_of([&] { rig.client().call("release", {{"sandbox", box}}); }).code == Code::not_found);
  CHECK(error_of([&] {
          rig.client().call("exec", shell("true", {{"sandbox", box}, {"tenant", "b"}}));
        }).code == Code::not_found);
  CHECK(rig.client().call("acquire", {{"tenant", "b"}, {"idempotency_key", "k"}})["sandbox"].text() != box.text());

  rig.client().call("release", {{"sandbox", box}, {"tenant", "a"}});
  const auto told = [&](const char* tenant) {
    return refusal([&] { rig.client().call("processes", {{"sandbox", box}, {"tenant", tenant}}); });
  };
  CHECK_THAT(told("a"), Contains("was released"));
  CHECK_THAT(told("b"), Contains("not_found") && !Contains("was released"));
}

TEST_CASE_METHOD(Rig, "run acquires and executes and releases") {
  const Value result = client().call("run", shell("echo $A; cat; exit 2", {{"env", Map{{"A", "1"}}}, {"stdin", "in"}}));
  CHECK(result["stdout"].text() == "1\nin");
  CHECK(result["exit_code"].number() == 2);
  CHECK(result["warm"].flag());
  CHECK_FALSE(result["isolation"].is_nil());
  CHECK(error_of([&] { client().call("run", shell("true", {{"cwd", "/nowhere"}})); }).may_have_started == false);
  CHECK(listed(client()) == 0);
}

TEST_CASE("a client that disconnects at any moment leaks nothing") {
  Rig rig("templates.default = {warm = 1, max = 3}");
  Dice dice(4);
  for (int round = 0; round < 40; ++round) {
    std::string frames;
    protocol::append_frame(frames, {{"id", 1}, {"op", "acquire"}});
    protocol::append_frame(frames, shell("yes", {{"id", 2}, {"op", "run"}, {"stream", round % 2 == 0}}));
    protocol::append_frame(
        frames, shell("sleep 500 & cat",
                      {{"id", 3}, {"op", "exec"}, {"sandbox", rig.box()}, {"stdin_open", true}, {"after", 1}}));
    RawClient visitor(rig.daemon());
    visitor.write(frames.substr(0, dice.below(2 * frames.size())));
    if (dice.below(3) == 0) visitor.half_close();
    std::this_thread::sleep_for(Millis(dice.below(size_t{1} << dice.below(10))));
  }
  CHECK(
      eventually([&] { return listed(rig.client()) == 1 && rig.daemon().count("waiting") == 0 && !rig.runs("cat"); }));
}

TEST_CASE_METHOD(Rig, "the sandbox of a run is never handed to another request") {
  const auto run = client().submit("run", shell("cat", {{"idempotency_key", "k"}, {"stdin_open", true}}));
  CHECK(error_of([&] { client().call("acquire", {{"idempotency_key", "k"}}); }).code == Code::conflict);
  client().call("send", {{"request", run}, {"eof", true}});
  CHECK(client().wait(run)["exit_code"].number() == 0);
}

TEST_CASE_METHOD(Rig, "the env of a lease counts towards the size of a command") {
  const auto large_env = [](const char* prefix) {
    Map env;
    for (int i = 0; i < 6; ++i) env.emplace_back(cat(prefix, i), std::string(100 * kKiB, 'x'));
    return env;
  };
  const Value box = client().call("acquire", {{"env", large_env("A")}})["sandbox"];
  for (const char* op : {"exec", "spawn"}) {
    CHECK(error_of([&] {
            client().call(op, shell("true", {{"sandbox", box}, {"env", large_env("B")}}));
          }).code == Code::too_large);
  }
}

TEST_CASE_METHOD(Rig, "a last release is carried out though the replies before it are never read") {
  const Value box = client().call("acquire", {{"detached", true}})["sandbox"];
  std::string frames;
  for (int id = 0; id < 5000; ++id) protocol::append_frame(frames, {{"id", id}, {"op", "ping"}});
  protocol::append_frame(frames, {{"id", 0}, {"op", "release"}, {"sandbox", box}});
  RawClient(daemon()).write(frames);
  CHECK(eventually([&] { return listed(client()) == 0; }));
}

}  // namespace
}  // namespace sandpool::testing
