// Pausing, moving to disk, and waking, in one daemon and across two.
#include <filesystem>
#include <thread>

#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

std::string acquire_detached(Client& client, std::optional<Millis> ttl = {}) {
  return client.acquire({{.ttl = ttl, .detached = true, .labels = {{"job", "7"}}}, {}, {{"MODE", "fast"}}}).sandbox;
}

TEST_CASE("a pause frees the CPU and a stream survives it") {
  Rig rig("templates.default.warm = 1\nparking.paused_after = '1s'\nlimits.agent_timeout = '6s'");
  const Value process = rig.call("spawn", {{"argv", Array{"cat"}}})["process"];
  const auto spinning = rig.start("echo; while :; do :; done");
  CHECK_FALSE(rig.call("pause")["saved"].flag());
  rig.call("pause");
  CHECK(rig.listing(rig.box())["state"].text() == "paused");
  std::this_thread::sleep_for(Millis(8500));  // a paused agent's silence must not count against it
  CHECK(eventually([&] { return rig.listing(rig.box())["cpu_percent"].number() < 10; }));
  CHECK_FALSE(rig.listing(rig.box())["on_disk"].flag());  // a request is open
  rig.call("resume");
  rig.call("resume");

  std::string echoed;
  const auto attached = rig.submit("attach", {{"process", process}},
                                   [&](std::string_view /*event*/, std::string_view data) { echoed += data; });
  const std::string sent = Dice(1).bytes(10'000);
  rig.call("input", {{"process", process}, {"data", Bytes{sent}}});
  rig.call("pause");
  rig.call("input", {{"process", process}, {"data", "line\n"}, {"eof", true}});  // which wakes it
  rig.client().wait(attached);
  CHECK((echoed == sent + "line\n"));

  rig.call("pause");
  rig.client().release(rig.box());
  CHECK(error_of([&] { rig.client().wait(spinning); }).code == Code::sandbox_lost);
}

TEST_CASE_METHOD(Rig, "a stream survives many pauses in quick succession") {
  std::string sent;
  std::string echoed;
  const auto cat_id = submit("exec", {{"argv", Array{"cat"}}, {"stream", true}, {"stdin_open", true}},
                             [&](std::string_view /*event*/, std::string_view data) { echoed += data; });
  Dice dice(2);
  for (int i = 0; i < 20; ++i) {
    const std::string piece = dice.bytes(dice.below(200'000));
    sent += piece;
    client().submit("send", {{"request", cat_id}, {"data", Bytes{piece}}, {"eof", i == 19}});
    call("pause");
    call("resume");
  }
  client().wait(cat_id);
  CHECK((echoed == sent));
}

TEST_CASE("a paused or idle sandbox moves to disk and wakes on the next request") {
  Rig rig("templates.default = {warm = 0, spare = 0, max = 1}\nparking = {paused_after = '1s', idle_after = '2s'}");
  const auto on_disk = [&] { return rig.listing(rig.box())["on_disk"].flag() && rig.daemon().machines().empty(); };
  const std::string identity = rig.output("sleep 500 >/dev/null 2>&1 & cat /etc/machine-id | tee /dev/shm/id");
  rig.call("pause");
  REQUIRE(eventually(on_disk));
  CHECK(rig.listing(rig.box())["memory_bytes"].number() == 0);
  const std::string other = rig.client().acquire().sandbox;  // it no longer counts against max
  const auto no_room = rig.submit("resume", {{"wait_ms", 300}});
  const auto behind_it = rig.submit("processes");
  for (const auto request : {no_room, behind_it})
    CHECK_THAT(refusal([&] { rig.client().wait(request); }), Contains("within 300ms"));
  rig.client().release(other);
  REQUIRE(eventually(on_disk));  // a release is answered before its machine has gone
  rig.client().checkpoint(rig.box(), {"asleep"});
  CHECK(on_disk());

  std::vector<Client::RequestId> writes;
  writes.reserve(20);
  for (int i = 0; i < 20; ++i) writes.push_back(rig.submit("mkdir", {{"path", cat("/tmp/d", i)}}));
  const auto before = static_cast<uint64_t>(wall_clock().count());
  CHECK(std::stoull(rig.output("date +%s%3N")) + 1500 > before);
  for (const auto write : writes) rig.client().wait(write);
  CHECK(rig.output("pgrep -c sleep; cat /etc/machine-id /dev/shm/id") == cat("1\n", identity, identity));

  REQUIRE(eventually(on_disk));
  CHECK(rig.output("ls /tmp | wc -l") == "20\n");
  REQUIRE(eventually(on_disk));
  rig.client().restore(rig.box(), "asleep");
  CHECK(rig.output("ls /tmp | wc -l") == "0\n");
  REQUIRE(eventually(on_disk));
  const uint64_t restores = rig.client().call("stats")["pools"].items().at(0)["restore_us"]["count"].number();
  rig.client().release(rig.box());
  CHECK(rig.stored("sandboxes") == 0);
  CHECK(rig.client().call("stats")["pools"].items().at(0)["restore_us"]["count"].number() == restores);
}

TEST_CASE("a sandbox on disk can be booted instead of woken and its file system is mended") {
  if (!has_own_kernel()) skip("this back end boots no disks");
  Rig rig("templates.default.warm = 0\nparking.paused_after = '1s'");
  const std::string disk = "/dev/$(ls /proc/fs/ext4)";
  const std::string free_blocks =
      cat("dumpe2fs ", disk, " 2>/dev/null | awk '/ free blocks, / { n += $1 } END { print n }'");
  // A file that is open and has no name keeps its blocks until a check of the disk gives them back.
  rig.output(
      "echo kept >/note; head -c 8000000 /dev/urandom >/gone; exec 3</gone; rm /gone; sleep 500 >/dev/null 2>&1 & "
      "sync");
  const uint64_t before = std::stoull(rig.output(free_blocks));
  rig.call("pause");
  REQUIRE(eventually([&] { return rig.listing(rig.box())["on_disk"].flag(); }));
  rig.call("resume", {{"from_disk", true}});
  CHECK(rig.output("cat /note; pgrep sleep || true") == "kept\n");
  CHECK(std::stoull(rig.output("sync; " + free_blocks)) > before + 1900);
}

TEST_CASE("detached sandboxes are there after a graceful stop") {
  Rig rig("templates.default.warm = 1\nlimits.drain = '0s'");
  const std::string kept = acquire_detached(rig.client());
  const std::string brief = acquire_detached(rig.client());
  const std::string attached = rig.box();
  rig.output_in(kept, "echo here >/dev/shm/note");
  bool started = false;
  const auto open = rig.client().submit("exec", shell("echo; exec sleep 500", {{"sandbox", kept}, {"stream", true}}),
                                        [&](auto /*event*/, auto /*data*/) { started = true; });
  rig.client().wait_until([&] { return started; });
  rig.client().call("pause", {{"sandbox", brief}});
  rig.client().call("set_ttl", {{"sandbox", brief}, {"ttl_ms", 300}});
  rig.restart(SIGTERM, [&] {
    CHECK_THAT(refusal([&] { rig.client().wait(open); }), Contains("shutting_down") && Contains("moved to disk"));
    std::this_thread::sleep_for(Millis(300));
  });

  CHECK(eventually([&] { return rig.listing(brief).is_nil() && rig.stored("sandboxes") == 1; }));
  CHECK(rig.listing(attached).is_nil());
  const Value listed = rig.listing(kept);
  CHECK(listed["on_disk"].flag());
  CHECK(listed["labels"]["job"].text() == "7");
  CHECK(listed["ttl_ms"].number() + listed["age_ms"].number() == Approx(3'600'000).margin(1000));
  rig.client().call("set_labels", {{"sandbox", kept}, {"labels", Map{{"step", "2"}}}, {"remove", Array{"job"}}});
  rig.restart(SIGKILL);
  CHECK((rig.client().call("list", {{"sandbox", kept}})["sandboxes"].items().at(0)["labels"] ==
         Value(Map{{"step", "2"}})));
  CHECK(rig.output_in(kept, "echo $MODE; cat /dev/shm/note; pgrep -c sleep") == "fast\nhere\n1\n");
  CHECK(rig.listing(kept)["memory"] == rig.listing(rig.box())["memory"]);

  // It has run since it was saved, so that state must not come back.
  const pid_t supervisor = rig.supervisor();
  rig.restart(SIGKILL, [&] { kill(supervisor, SIGKILL); });
  CHECK(rig.listing(kept).is_nil());
}

TEST_CASE_METHOD(Rig, "a detached sandbox that is paused outlives its machine and its daemon") {
  const std::string kept = acquire_detached(client());
  output_in(kept, "echo 1 >/dev/shm/note");
  CHECK(client().call("pause", {{"sandbox", kept}})["saved"].flag());
  kill(static_cast<pid_t>(listing(kept)["host_pid"].number()), SIGKILL);
  REQUIRE(eventually([&] { return listing(kept)["on_disk"].flag(); }));
  output_in(kept, "echo 2 >>/dev/shm/note");
  client().call("pause", {{"sandbox", kept}});
  restart(SIGKILL);
  const std::string copy = client().fork(kept).at(0);
  CHECK(output_in(copy, "cat /dev/shm/note") == "1\n2\n");
  client().release(copy);
  client().release(kept);
  restart(SIGKILL);
  CHECK(client().call("list")["sandboxes"].items().empty());
}

TEST_CASE("a stop names a sandbox whose disk was deleted under it") {
  if (!has_own_kernel()) skip("its disk is in memory");
  Rig rig("templates.default = {warm = 0, spare = 0}");
  const std::string id = rig.client().acquire({{.detached = true}}).sandbox;
  REQUIRE(std::filesystem::remove_all(rig.daemon().folder() / ("state/sandboxes/" + id)) > 0);
  CHECK(rig.daemon().stop(SIGTERM) == 1);
  CHECK_THAT(rig.daemon().log(), Contains(id + ": "));
  rig.restart(SIGTERM);
}

}  // namespace
}  // namespace sandpool::testing
