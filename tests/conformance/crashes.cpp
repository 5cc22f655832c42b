// Sandboxes outlive a daemon that is killed, and nothing outlives them.
#include <fcntl.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "io/process.h"
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

struct Crashing : Rig {
  explicit Crashing(const std::string& config = "")
      : Rig(cat("proxy_uids = [", geteuid(), "]\ntemplates.default.warm = 1\n", config)) {}

  std::string take(Map terms = {}) { return client().call("acquire", std::move(terms))["sandbox"].text(); }
  Value in(const std::string& id, std::string_view op, Map arguments = {}) {
    arguments.emplace_back("sandbox", id);
    return client().call(op, std::move(arguments));
  }
  pid_t vmm_of(const std::string& id) { return static_cast<pid_t>(listing(id)["host_pid"].number()); }
  std::string ending_of(const std::string& id, Map more = {}) {
    return refusal([&] { in(id, "processes", std::move(more)); });
  }
  /// Waits until it has gone from `list`.
  std::string await_ending(const std::string& id) {
    REQUIRE(eventually([&] { return listing(id).is_nil(); }));
    return ending_of(id);
  }
  void await_noted(const std::string& id) {
    REQUIRE(eventually([&] { return read_text(daemon().folder() / "state/endings").find(id) != std::string::npos; }));
  }
  /// Through the supervisor's own descriptor.
  Fd journal_of(pid_t supervisor, const std::string& id) {
    const std::string folder = cat("/proc/", supervisor, "/fd/");
    for (const std::string& fd : names_in(folder)) {
      if (std::filesystem::read_symlink(folder + fd).string().find("journal") != std::string::npos &&
          read_text(folder + fd).find(id) != std::string::npos)
        return open_file(folder + fd, O_RDWR);
    }
    FAIL("it has no journal");
    return {};
  }
};

TEST_CASE("after a crash a sandbox is the same machine and every op works on it") {
  Crashing rig("quota.sandboxes = 3");
  const std::string id = rig.take(
      {{"labels", Map{{"job", "7"}}}, {"env", Map{{"MODE", "fast"}}}, {"cwd", "/tmp"}, {"idempotency_key", "once"}});
  rig.in(id, "set_ttl", {{"ttl_ms", 7'200'000}});
  rig.in(id, "set_labels", {{"labels", Map{{"step", "2"}}}});
  rig.output_in(id, "echo disk >file; echo memory >/dev/shm/note");
  rig.in(id, "run_code", {{"code", "x = 42"}});
  const std::string cat_process = rig.in(id, "spawn", {{"argv", Array{"cat"}}})["process"].text();
  const std::string early = rig.client().checkpoint(id).checkpoint;
  const std::string copy = rig.client().fork(id).at(0);  // no entry of the store has its memory
  const Value before = rig.listing(id);

  rig.restart(SIGKILL);
  const Value after = rig.listing(id);
  for (const char* field :
       {"host_pid", "labels", "template", "state", "checkpoint", "cwd", "user", "memory", "detached"})
    CHECK((after[field] == before[field]));
  CHECK(after["ttl_ms"].number() + after["age_ms"].number() ==
        Approx(before["ttl_ms"].number() + before["age_ms"].number()).margin(5));
  CHECK(after["reclaim_ms"].number() <= 30'000);
  for (const std::string& one : {id, copy}) rig.in(one, "reclaim");
  CHECK(rig.daemon().count("leased") == 2);
  CHECK(error_of([&] { rig.client().fork(id, 2); }).code == Code::quota_exceeded);
  CHECK(error_of([&] { rig.take({{"idempotency_key", "once"}}); }).code == Code::conflict);

  const std::string show = "echo $MODE; cat file /dev/shm/note";
  CHECK(rig.output_in(id, show) == "fast\ndisk\nmemory\n");
  CHECK(rig.in(id, "run_code", {{"code", "print(x)"}})["stdout"].text() == "42\n");
  rig.in(id, "input", {{"process", cat_process}, {"data", "still here"}, {"eof", true}});
  CHECK(rig.in(id, "wait", {{"process", cat_process}})["stdout"].text() == "still here");
  const std::string noise = Dice(1).bytes(5 * kMiB);
  rig.client().write_file(id, "noise", noise);
  CHECK((rig.client().read_file(id, "noise") == noise));

  rig.output_in(copy, "echo later >>/dev/shm/note");
  const std::string late = rig.client().checkpoint(copy).checkpoint;
  rig.client().restore(id, late);
  const pid_t rolled_back = rig.vmm_of(id);
  rig.client().call("delete_checkpoint", {{"checkpoint", late}});
  rig.client().call("delete_checkpoint", {{"checkpoint", early}});
  rig.client().release(copy);
  rig.restart(SIGKILL);
  rig.in(id, "reclaim");
  CHECK(rig.vmm_of(id) == rolled_back);
  CHECK(rig.output_in(rig.client().fork(id).at(0), show) == "fast\ndisk\nmemory\nlater\n");
}

TEST_CASE_METHOD(Crashing, "commands run on through a crash and their output and results are kept") {
  const std::string id = box();
  start("echo early; until [ -e /tmp/go ]; do sleep 0.1; done; echo late >&2; exit 3");
  start("seq 200000");
  // It ends while there is no daemon, and shows that by waking the host's end of a sleep.
  start("echo once >>/tmp/runs; echo begun; sleep 1; echo done; exit 4");
  restart(SIGKILL, [] { sleep(2); });
  in(id, "reclaim");
  std::map<std::string, std::string> processes;
  const Value listed = in(id, "processes");
  for (const Value& one : listed["processes"].items())
    processes[one["argv"].items().at(2).text().substr(0, 9)] = one["process"].text();
  const auto wait = [&](const std::string& start) { return in(id, "wait", {{"process", processes.at(start)}}); };

  const Value ended = wait("echo once");
  CHECK(cat(ended["stdout"].text(), ended["exit_code"].number()) == "begun\ndone\n4");
  CHECK(output_in(id, "touch /tmp/go; cat /tmp/runs") == "once\n");
  const Value running = wait("echo earl");
  CHECK(cat(running["stdout"].text(), running["stderr"].text(), running["exit_code"].number()) == "early\nlate\n3");
  if (!processes.contains("seq 20000")) return;  // its result had arrived
  const Value chatty = wait("seq 20000");
  CHECK(chatty["truncated"].flag());
  CHECK(chatty["stdout"].text().size() > 200 * kKiB);
  CHECK(chatty["stdout"].text().ends_with("199999\n200000\n"));
}

TEST_CASE("after a crash only its owner can reclaim a sandbox and one that is not reclaimed ends") {
  Crashing rig;
  const std::string kept = rig.take();
  const std::string left = rig.take();
  const std::string detached = rig.take({{"detached", true}});
  rig.daemon().configure(cat("proxy_uids = [", geteuid(), "]\ntemplates.default.warm = 1\nlimits.reclaim = '5s'"));
  rig.restart(SIGKILL);
  std::optional<Client> owner = rig.daemon().connect();
  owner->call("reclaim", {{"sandbox", kept}});
  CHECK_THAT(refusal([&] {
               rig.in(left, "reclaim", {{"tenant", "ann"}});
             }),
             StartsWith("not_found: there is no sandbox"));
  CHECK(error_of([&] { rig.in(kept, "reclaim"); }).code == Code::conflict);

  CHECK_THAT(rig.await_ending(left), StartsWith("not_found: at 20") && Contains("was not reclaimed within 5s"));
  CHECK(rig.listing(kept)["reclaim_ms"].is_nil());
  owner.reset();
  CHECK_THAT(rig.await_ending(kept), Contains("ended with the connection"));
  CHECK(rig.output_in(detached, "echo on") == "on\n");
  rig.client().release(detached);
}

TEST_CASE_METHOD(Crashing, "a paused sandbox stays paused through a crash and can be saved and resumed") {
  const bool detached = GENERATE(false, true);
  const std::string id = take({{"detached", detached}});
  in(id, "spawn", shell("while :; do echo >>/dev/shm/ticks; sleep 0.02; done"));
  output_in(id, "sleep 0.1; echo kept >/dev/shm/note");
  in(id, "pause");
  const pid_t vmm = vmm_of(id);
  restart(SIGKILL);
  in(id, "reclaim");
  CHECK(output_in(client().fork(id).at(0), "cat /dev/shm/note") == "kept\n");
  CHECK(listing(id)["state"].text() == "paused");
  CHECK(vmm_of(id) == vmm);
  CHECK(output_in(id, "cd /dev/shm; : >ticks; until [ -s ticks ]; do sleep 0.02; done; cat note") == "kept\n");
  CHECK(stored("sandboxes") == 0);
  const Value all = client().call("list");
  for (const Value& one : all["sandboxes"].items()) client().release(one["sandbox"].text());
}

TEST_CASE_METHOD(Crashing, "a crash in the middle of a checkpoint leaves the guest running") {
  const std::string id = take({{"detached", true}});
  output_in(id, "head -c 40M /dev/urandom >/dev/shm/data; md5sum /dev/shm/data >/tmp/sum");
  client().checkpoint(id);
  const TimePoint start = Clock::now();
  client().checkpoint(id);
  const Millis usual = elapsed(start);
  for (const int percent : {30, 60, 85}) {
    client().checkpoint(id);  // a daemon's first takes longer
    client().submit("checkpoint", {{"sandbox", id}});
    client().call("ping");
    usleep(usual.count() * 10 * percent);
    restart(SIGKILL);
    output_in(id, "md5sum -c /tmp/sum");
  }
  client().restore(id, client().checkpoint(id).checkpoint);
  output_in(id, "md5sum -c /tmp/sum");
  client().release(id);
}

TEST_CASE_METHOD(Crashing, "a machine that was yielding the CPU at a crash gets its priority back") {
  if (!has_own_kernel()) skip("gVisor's sandboxes do not yield once they have started");
  const std::string id = take({{"detached", true}});
  const pid_t vmm = vmm_of(id);
  const int usual = getpriority(PRIO_PROCESS, vmm);
  io::yield_cpu(vmm, true);  // as while a restore ends the old machine
  REQUIRE(sched_getscheduler(vmm) == SCHED_BATCH);
  restart(SIGKILL);
  output_in(id, "true");
  CHECK(sched_getscheduler(vmm) == SCHED_OTHER);
  CHECK(getpriority(PRIO_PROCESS, vmm) == usual);
  client().release(id);
}

TEST_CASE_METHOD(Crashing, "a crash before a detached sandbox is stored undoes its pause") {
  const std::string id = take({{"detached", true}});
  output_in(id, "head -c 60M /dev/urandom >/dev/shm/data; md5sum /dev/shm/data >/tmp/sum");
  const auto is_paused = [&] { return listing(id)["state"].text() == "paused"; };
  client().submit("pause", {{"sandbox", id}});
  REQUIRE(eventually(is_paused));
  restart(SIGKILL);
  CHECK(stored("sandboxes") == (is_paused() ? 1 : 0));
  output_in(id, "md5sum -c /tmp/sum");
  client().release(id);
}

TEST_CASE_METHOD(Crashing, "a drain outlasts a crash and ends with a stop") {
  client().call("drain");
  restart(SIGKILL);
  CHECK_THAT(refusal([&] { take(); }), Contains("is draining"));
  restart(SIGTERM);
  CHECK(output_in(take(), "echo on") == "on\n");
}

TEST_CASE_METHOD(Crashing, "a SIGTERM that the supervisor got earlier ends nothing at a crash") {
  const std::string id = take();
  const pid_t parent = supervisor();
  kill(parent, SIGTERM);
  const std::string status = cat("/proc/", parent, "/status");
  REQUIRE(eventually([&] { return read_text(status).find("ShdPnd:\t0000000000000000") != std::string::npos; }));
  restart(SIGKILL);
  in(id, "reclaim");
  CHECK(output_in(id, "echo on") == "on\n");
}

TEST_CASE("nothing is orphaned if no daemon comes back after a crash") {
  Crashing rig("limits.downtime = '2s'\naudit_log = 'audit'");
  const std::string id = rig.take({{"detached", true}, {"network", Array{"public"}}});
  rig.output_in(id, "true");
  rig.await_noted(id);
  const pid_t supervisor = rig.supervisor();
  const bool kills_supervisor = GENERATE(false, true);
  write_text(rig.daemon().folder() / "state/sandboxes/notes", "");
  std::vector<Fd> processes;
  for (const pid_t pid : io::family_of(supervisor)) processes.push_back(io::open_process(pid));
  rig.restart(SIGKILL, [&] {
    if (kills_supervisor) kill(supervisor, SIGKILL);
    for (const Fd& process : processes) CHECK(eventually([&] { return !process || io::has_ended(process.get()); }));
    CHECK(eventually([&] { return rig.daemon().machine_folders() == std::vector<std::string>{"notes"}; }));
    CHECK(cgroups_of(supervisor).empty());
    std::remove((rig.daemon().folder() / "state/sandboxes/notes").c_str());
  });
  CHECK_THAT(rig.ending_of(id), Contains("while no daemon was running"));
  const std::string audit = rig.daemon().folder() / "audit";
  CHECK(eventually([&] { return read_text(audit).find("was found to be lost") != std::string::npos; }));
}

TEST_CASE_METHOD(Crashing, "after a crash of the supervisor its sandboxes are lost and the daemon goes on") {
  const std::string id = take();
  const pid_t first = supervisor();
  kill(first, SIGKILL);
  CHECK_THAT(await_ending(id), StartsWith("sandbox_lost") && Contains("its supervisor had ended"));
  REQUIRE(daemon().settle());
  CHECK(eventually([&] { return cgroups_of(first).empty(); }));
  const std::string next = take();
  restart(SIGKILL);
  in(next, "reclaim");
  CHECK(output_in(next, "echo on") == "on\n");
}

TEST_CASE_METHOD(Crashing, "an idle guest is not woken more often after a crash") {
  const std::string id = take();
  CHECK(output_in(id, "echo idle") == "idle\n");
  const std::string tasks = cat("/proc/", vmm_of(id), "/task/");
  const auto times_run = [&] {
    int64_t sum = 0;
    for (const std::string& task : names_in(tasks)) {
      std::ifstream counts(tasks + task + "/schedstat");  // nothing, if the thread has just ended
      std::array<int64_t, 3> fields{};
      for (int64_t& field : fields) counts >> field;
      sum += fields[2];
    }
    return sum;
  };
  const auto wakes_in_a_second = [&] {
    const int64_t before = times_run();
    std::this_thread::sleep_for(Millis(1000));
    return times_run() - before;
  };
  const int64_t usual = wakes_in_a_second();
  restart(SIGKILL, [&] { CHECK(eventually([&] { return wakes_in_a_second() < 2 * usual + 50; })); });
}

TEST_CASE_METHOD(Crashing, "a journal that is damaged in a crash costs its own sandbox and says so") {
  const std::array ids{take(), take(), take()};
  await_noted(ids[2]);
  const pid_t parent = supervisor();
  const Fd lost = io::open_process(vmm_of(ids[0]));
  restart(SIGKILL, [&] {
    REQUIRE(eventually([&] { return daemon().machines().size() == ids.size(); }));
    write_at(journal_of(parent, ids[0]), 50, "damage", "a journal");
    check(ftruncate(journal_of(parent, ids[1]).get(), 60), "cannot cut a journal");
  });
  CHECK_THAT(ending_of(ids[0]), StartsWith("not_found") && Contains("its journal fails its checksum"));
  CHECK_THAT(ending_of(ids[1]), Contains("its journal is cut short"));
  CHECK(eventually(
      [&] { return io::has_ended(lost.get()) && daemon().log().find("cannot be taken over") != std::string::npos; }));
  in(ids[2], "reclaim");
  CHECK(output_in(ids[2], "echo on") == "on\n");
}

TEST_CASE_METHOD(Crashing, "only its owner hears how a sandbox ended and that outlasts a crash and a stop") {
  std::map<std::string, std::string> endings;
  const auto expect = [&](const std::string& id, const std::string& code, const std::string& how) {
    CHECK_THAT(endings[id] = await_ending(id), StartsWith(code + ": at 20") && Contains(how));
  };
  expect(take({{"ttl_ms", 1}}), "not_found", "reached the end of its time to live");
  const std::string killed = take();
  kill(vmm_of(killed), SIGKILL);
  expect(killed, "sandbox_lost", has_own_kernel() ? "was killed by SIGKILL" : "runsc");
  if (has_own_kernel()) {
    const std::string panicked = take();
    error_of([&] { output_in(panicked, "echo c >/proc/sysrq-trigger"); });
    expect(panicked, "sandbox_lost", "the guest's kernel panicked; its last words: ");
  }
  const std::string released = take();
  client().release(released);
  expect(released, "not_found", "was released");

  const std::string unseen = take();
  const Fd vmm = io::open_process(vmm_of(unseen));
  restart(SIGKILL, [&] { io::signal_process(vmm, SIGKILL); });
  expect(unseen, "sandbox_lost", has_own_kernel() ? "was killed by SIGKILL" : "runsc");
  restart(SIGTERM);
  for (const auto& [id, ending] : endings) {
    CHECK(ending_of(id) == ending);
    CHECK_THAT(ending_of(id, {{"tenant", "ann"}}), StartsWith("not_found: there is no sandbox"));
  }
}

TEST_CASE_METHOD(Crashing, "a daemon that cannot start after a crash leaves the sandboxes for the next") {
  const std::string id = take();
  restart(SIGKILL, [&] {
    std::remove(daemon().socket().c_str());
    write_text(daemon().socket(), "");
    CHECK_THAT(refusal([&] { daemon().start(); }), Contains("is not a socket"));
    std::remove(daemon().socket().c_str());
  });
  in(id, "reclaim");
  CHECK(output_in(id, "echo on") == "on\n");
}

}  // namespace
}  // namespace sandpool::testing
