// What guests, callers and operators see while the host's disk is full.
#include <thread>

#include "tests/conformance/own_disk.h"

namespace sandpool::testing {
namespace {

size_t waits_for_room(Rig& rig) {
  const std::string log = rig.daemon().log();
  return std::ranges::count_if(split(log, '\n'),
                               [](auto line) { return line.find("waiting for room") != std::string::npos; });
}

TEST_CASE("a guest's writes wait while the host's disk is full and none is lost") {
  OwnDisk disk("templates.default = {warm = 0, spare = 0}\nlimits.agent_timeout = '3s'");
  disk.mount_small();
  Terminal& rig = disk.rig.value();
  rig.client().write_file(rig.box(), "/old", "old\n");
  const std::string sum = rig.output("sync; seq 200000 | md5sum");
  // Its end makes the agent itself wait for the disk.
  const auto upload = rig.submit("write_file", {{"path", "/large"}, {"stream", true}});
  rig.call("stat", {{"path", "/"}});

  disk.fill();
  CHECK(rig.bash("sandpool health; echo $?") == "the disk of the state folder is full; free some space there\n1\n");
  CHECK_THAT(rig.bash("sandpool stats"), Contains("state folder is full"));
  CHECK(rig.bash("sandpool stats --prometheus | grep ^sandpool_disk_full") == "sandpool_disk_full 1\n");
  // Not always 0: the daemon and the guest may each give a few blocks back.
  CHECK(std::stoull(rig.bash("sandpool stats --prometheus | sed -n 's/^sandpool_disk_free_bytes //p'")) < 16 * kMiB);
  CHECK(eventually([&] { return rig.daemon().log().find("the disk is full") != std::string::npos; }));
  const auto replace = [&] { rig.client().write_file(rig.box(), "/old", "new\n"); };
  if (has_own_kernel()) CHECK_THAT(refusal(replace), Contains("no_space") && Contains("host's disk is full"));

  const auto writer = rig.start("seq 200000 >/out && echo && sync");
  const std::string large = Dice(1).bytes(8 * kMiB);
  rig.client().submit("send", {{"request", upload}, {"data", Bytes{large}}, {"eof", true}});
  rig.client().call("ping");
  for (const TimePoint end = Clock::now() + Millis(6000); Clock::now() < end; std::this_thread::sleep_for(Millis(50)))
    rig.client().call("ping");
  if (has_own_kernel()) CHECK_FALSE((rig.client().done(writer) || rig.client().done(upload)));

  disk.make_room();
  CHECK(rig.client().wait(writer)["exit_code"].number() == 0);
  rig.client().wait(upload);
  const std::string uncached = has_own_kernel() ? "sync; echo 3 >/proc/sys/vm/drop_caches; " : "";
  CHECK(rig.output(uncached + "md5sum </out; cat /old") == sum + "old\n");
  CHECK((rig.client().read_file(rig.box(), "/large") == large));
  CHECK(rig.bash("sandpool health") == "ready\n");
  CHECK(eventually([&] { return rig.daemon().log().find("has room again") != std::string::npos; }));
}

TEST_CASE("a pause or a stop that cannot save a sandbox says so") {
  OwnDisk disk("templates.default = {warm = 0, spare = 0}");
  disk.mount_small();
  Terminal& rig = disk.rig.value();
  std::vector<std::string> ids;
  for (int i = 0; i < 3; ++i) ids.push_back(rig.client().acquire({{.detached = true}}).sandbox);
  rig.output_in(ids[0], "echo kept >/dev/shm/note");
  rig.client().call("pause", {{"sandbox", ids[0]}});
  for (const size_t i : {1, 2}) rig.output_in(ids[i], "head -c 48M /dev/urandom >/dev/shm/data");

  if (has_own_kernel()) {
    const std::string saved = rig.client().checkpoint(rig.box()).checkpoint;
    disk.fill();
    CHECK_THAT(refusal([&] { rig.client().restore(rig.box(), saved); }), Contains("no_space"));
    CHECK_THAT(refusal([&] { rig.client().acquire({{.checkpoint = saved}}); }), Contains("no_space"));
    CHECK_THAT(rig.daemon().log(), !Contains("sandbox lost"));
    disk.make_room();
    rig.client().release(rig.box());
  }

  for (const uint64_t room : {uint64_t{0}, 20 * kMiB}) {
    disk.fill(room);
    CHECK_THAT(rig.bash(cat("sandpool pause ", ids[1], "; echo exit $?")), Contains("no_space") && !Contains("exit 0"));
    CHECK(rig.listing(ids[1])["state"].text() == "running");
  }
  CHECK(rig.output_in(ids[1], "wc -c </dev/shm/data") == "50331648\n");

  kill(rig.daemon().pid(), SIGTERM);
  REQUIRE(eventually([&] { return waits_for_room(rig) == 1; }));
  CHECK(rig.daemon().stop(SIGTERM) == 1);
  const std::string log = rig.daemon().log();
  CHECK_THAT(log.substr(log.rfind("sandpoold: ") + 1),
             Contains("could not be saved") && !Contains(ids[0]) && Contains(ids[1]) && Contains(ids[2]));
  disk.make_room();
  rig.restart(SIGTERM);
  if (has_own_kernel()) {
    disk.fill();
    CHECK_THAT(refusal([&] { rig.output_in(ids[0], "true"); }), Contains("no_space"));
    disk.make_room();
  }
  CHECK(rig.output_in(ids[0], "cat /dev/shm/note") == "kept\n");
  rig.client().release(ids[0]);
}

TEST_CASE("a stop on a full disk waits for room and keeps detached sandboxes") {
  OwnDisk disk("templates.default = {warm = 0, spare = 0}\nlimits.drain = '0s'");
  disk.mount_small();
  Terminal& rig = disk.rig.value();
  const std::string id = rig.client().acquire({{.detached = true}}).sandbox;
  const std::string sums =
      rig.output_in(id, "head -c 48M /dev/urandom | tee /dev/shm/data | md5sum; seq 200000 | md5sum");
  disk.fill();
  rig.client().call("spawn", shell("seq 200000 >/out; sync; : >/dev/shm/done", {{"sandbox", id}}));

  kill(rig.daemon().pid(), SIGTERM);
  REQUIRE(eventually([&] { return waits_for_room(rig) == 1; }));
  std::filesystem::resize_file(disk.state + "/filler", std::filesystem::file_size(disk.state + "/filler") - 24 * kMiB);
  REQUIRE(eventually([&] { return waits_for_room(rig) == 2; }));  // as that was too little
  disk.make_room();
  CHECK(rig.daemon().wait_for_exit() == 0);
  rig.restart(SIGTERM);
  CHECK(rig.output_in(id, "cd /dev/shm; until [ -e done ]; do sleep 0.1; done; md5sum <data; md5sum </out") == sums);
  rig.client().release(id);
}

}  // namespace
}  // namespace sandpool::testing
