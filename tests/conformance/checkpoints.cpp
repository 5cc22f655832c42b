// Checkpoints, going back to them, forks, and templates made from them.
#include <fcntl.h>

#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

/// A process whose count is in its memory alone. It answers each line with the next number.
struct Counter {
  Counter(Client& client, const std::string& sandbox)
      : client(client),
        process(client.call("spawn",
                            shell("n=0; while read _; do n=$((n + 1)); echo $n >/dev/shm/n; echo >/dev/shm/done; done",
                                  {{"sandbox", sandbox}}))["process"]) {
    client.call("exec", shell("mkfifo /dev/shm/done", {{"sandbox", sandbox}}));
  }

  int next(const std::string& sandbox) {
    client.call("input", {{"sandbox", sandbox}, {"process", process}, {"data", "\n"}});
    return std::stoi(
        client.call("exec", shell("read _ </dev/shm/done; cat /dev/shm/n", {{"sandbox", sandbox}}))["stdout"].text());
  }

  Client& client;
  Value process;
};

std::string acquire_from(Client& client, const std::string& checkpoint) {
  return client.acquire({{.checkpoint = checkpoint}}).sandbox;
}

TEST_CASE_METHOD(Rig, "a restore brings back memory and processes and disk at any depth") {
  Counter counter(client(), box());
  std::vector<std::string> taken;
  for (int depth = 1; depth <= 3; ++depth) {
    CHECK(counter.next(box()) == depth);
    output(cat("echo ", depth, " >>/steps; head -c 1M /dev/urandom >/", depth, "; md5sum /", depth, " >>/sums"));
    const protocol::CheckpointInfo info = client().checkpoint(box());
    CHECK(info.parent.value_or("") == (taken.empty() ? "" : taken.back()));
    CHECK(info.size < 4 * kMiB);
    taken.push_back(info.checkpoint);
    counter.next(box());
    output("rm /steps; echo junk >/junk");
    client().restore(box(), taken.back());
  }
  const std::string uncached = has_own_kernel() ? "sync; echo 3 >/proc/sys/vm/drop_caches; " : "";
  CHECK(output(uncached + "md5sum --quiet -c /sums; cat /steps; ls /junk 2>/dev/null; hostname") ==
        cat("1\n2\n3\n", box(), "\n"));

  client().call("delete_checkpoint", {{"checkpoint", taken[1]}});
  CHECK(client().checkpoints().at(1).parent == taken[0]);
  client().restore(box(), taken[0]);
  CHECK(counter.next(box()) == 2);
  CHECK(output("cat /steps") == "1\n");
  client().call("delete_checkpoint", {{"checkpoint", taken[0]}});
  restart(SIGTERM);
  const std::string last = acquire_from(client(), taken[2]);
  CHECK(output_in(last, uncached + "md5sum --quiet -c /sums; cat /steps") == "1\n2\n3\n");

  client().call("delete_checkpoint", {{"checkpoint", taken[2]}});
  CHECK(output_in(last, "cat /steps") == "1\n2\n3\n");
  client().release(last);
  CHECK(eventually([&] {
    return std::ranges::none_of(names_in(daemon().folder() / "state/checkpoints/blobs"),
                                [](const std::string& name) { return name.starts_with("own-"); });
  }));
}

TEST_CASE_METHOD(Rig, "streams go on through a checkpoint and a restore cuts them off by name") {
  const std::string sent = Dice(5).bytes(12 * kMiB);
  std::string echoed;
  const auto cat_id = submit("exec", {{"argv", Array{"cat"}}, {"stream", true}, {"stdin_open", true}},
                             [&](std::string_view /*event*/, std::string_view data) { echoed += data; });
  client().checkpoint(box());  // the first takes long enough for any stream to end
  for (size_t at = 0; at < sent.size(); at += 4 * kMiB) {
    client().submit("send", {{"request", cat_id}, {"data", Bytes{sent.substr(at, 4 * kMiB)}}});
    client().checkpoint(box());
  }
  client().wait_until([&] { return echoed.size() >= sent.size(); });
  CHECK((echoed == sent));

  const std::string saved = client().checkpoint(box(), {"with cat"}).checkpoint;
  const auto restored = submit("restore", {{"checkpoint", "with cat"}});
  const auto behind = submit("processes");
  const Error cut = error_of([&] { client().wait(cat_id); });
  CHECK(cut.code == Code::interrupted);
  CHECK(cut.may_have_started == true);
  CHECK_THAT(cut.message, Contains(saved));
  CHECK(client().wait(restored)["sandbox"].text() == box());

  // The command was running at the checkpoint, so it still is.
  const Value process = client().wait(behind)["processes"].items().at(0)["process"];
  call("input", {{"process", process}, {"data", "again"}, {"eof", true}});
  CHECK(call("wait", {{"process", process}})["stdout"].text().ends_with(sent.substr(sent.size() - 1000) + "again"));
}

TEST_CASE_METHOD(Rig, "a checkpoint is consistent though files are being written") {
  const Value writer = call("spawn", {{"argv", Array{"python3", "-c", R"(
import os, select, sys
file, number = os.open("/log", os.O_RDWR | os.O_CREAT), 0
print(flush=True)
while not select.select([0], [], [], 0)[0]:
    os.pwrite(file, b"%4096d" % number, number % 512 * 4096)
    os.fsync(file)
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
    number += 1
print(all(int(os.pread(file, 4096, n % 512 * 4096)) == n for n in range(max(0, number - 512), number)))
)"}}})["process"];
  output("until [ -s /log ]; do sleep 0.1; done");
  for (int i = 0; i < 2; ++i) {
    const std::string copy = client().fork(box()).at(0);
    client().call("input", {{"sandbox", copy}, {"process", writer}, {"eof", true}});
    CHECK(client().call("wait", {{"sandbox", copy}, {"process", writer}})["stdout"].text() == "\nTrue\n");
    client().release(copy);
  }
}

TEST_CASE_METHOD(Rig, "a checkpoint that is taken while input is in the lane can be restored") {
  const std::string sent = Dice(3).bytes(6 * kMiB);
  const auto reader = start("echo; until [ -e /go ]; do sleep 0.1; done; wc -c", {{"stdin", Bytes{sent}}});
  REQUIRE(eventually([&] { return daemon().count("lane_bytes") >= 4 * kMiB; }));
  const std::string saved = client().checkpoint(box()).checkpoint;
  output("touch /go");
  CHECK(client().wait(reader)["exit_code"].number() == 0);
  client().restore(box(), saved);
  output("touch /go");
  client().write_file(box(), "/file", sent);
  CHECK((client().read_file(box(), "/file") == sent));
}

TEST_CASE_METHOD(Rig, "copies share no randomness or identity or disk and have the right time") {
  const std::string source =
      client().acquire({{.labels = {{"job", "7"}}}, {"user", "/tmp"}, {{"MODE", "fast"}}}).sandbox;
  Counter counter(client(), source);
  counter.next(source);
  const std::string saved = client().checkpoint(source).checkpoint;
  std::vector<std::string> copies = client().fork(source, 2);
  CHECK(listing(copies[1])["labels"]["job"].text() == "7");
  copies.push_back(client().fork(copies[0]).at(0));
  output_in(source, "sleep 2");
  for (int i = 0; i < 2; ++i) copies.push_back(acquire_from(client(), saved));
  copies.push_back(source);

  std::set<std::string> seen;
  for (const std::string& copy : copies) {
    const auto before = static_cast<uint64_t>(wall_clock().count());
    const std::string facts =
        output_in(copy,
                  "date +%s%3N; echo $MODE $USER $PWD $(hostname) $(cat mine); hostname >mine; head -c 16 /dev/urandom "
                  "| md5sum; cat /etc/machine-id /proc/sys/kernel/random/boot_id");
    const auto lines = split(facts, '\n');
    CHECK(std::stoull(std::string(lines.at(0))) + 1500 > before);
    CHECK(std::stoll(std::string(lines.at(0))) < wall_clock().count() + 1500);
    CHECK(lines.at(1) == "fast user /tmp " + copy);
    for (const size_t i : {2, 3, 4}) CHECK(seen.emplace(lines.at(i)).second);
    CHECK(counter.next(copy) == 2);
  }
  CHECK(client()
            .call("run", shell("echo $MODE", {{"checkpoint", saved}, {"env", Map{{"MODE", "slow"}}}}))["stdout"]
            .text() == "slow\n");
}

TEST_CASE_METHOD(Rig, "forks share their memory and end as their original would") {
  std::vector<std::string> copies;
  {
    Client holder = daemon().connect();
    const std::string source = holder.acquire().sandbox;
    const std::string sum = output_in(source, "head -c 48M /dev/urandom >/dev/shm/big; md5sum </dev/shm/big");
    copies = client().fork(source, 2);
    CHECK(output_in(copies[1], "md5sum </dev/shm/big") == sum);
    const auto memory = [&](const std::string& one) {
      return io::usage_of(static_cast<pid_t>(listing(one)["host_pid"].number())).memory;
    };
    if (has_own_kernel()) CHECK(memory(copies[1]) + 32 * kMiB < memory(source));
    const auto agent_ticks = output_in(
        copies[0],
        R"(ticks() { awk '{ print $14 + $15 }' /proc/1/stat; }; a=$(ticks); sleep 2; echo $(($(ticks) - a)))");
    CHECK(std::stoi(agent_ticks) < 50);  // of 200: it does not spin
    holder.release(source);
    CHECK(output_in(copies[0], "echo alive") == "alive\n");
  }
  CHECK(eventually([&] { return listing(copies[0]).is_nil() && listing(copies[1]).is_nil(); }));
}

TEST_CASE("copies count against max and a fork is all or nothing") {
  Rig rig("templates.default = {warm = 2, max = 3}\ncheckpoints = {templates = 1, cache = '0MiB'}");
  CHECK_THAT(refusal([&] { rig.client().fork(rig.box(), 3); }), Contains("bad_request") && Contains("max of 3"));
  CHECK_THAT(refusal([&] { rig.client().fork(rig.box(), 0); }), Contains("bad_request"));
  const std::string saved = rig.client().checkpoint(rig.box()).checkpoint;
  const std::string second = acquire_from(rig.client(), saved);
  CHECK_THAT(refusal([&] { rig.call("fork", {{"count", 2}, {"wait_ms", 100}}); }), Contains("timeout"));
  CHECK(rig.client().call("list")["sandboxes"].items().size() == 2);

  rig.client().fork(rig.box());
  rig.client().restore(rig.box(), saved);  // it needs no room
  rig.client().call("promote", {{"checkpoint", saved}, {"template", "side"}, {"warm", 0}});
  const std::string outsider = rig.client().acquire({{"side"}}).sandbox;
  CHECK(error_of([&] {
          rig.client().call("restore", {{"sandbox", outsider}, {"checkpoint", saved}, {"wait_ms", 0}});
        }).code == Code::timeout);
  rig.client().call("delete_template", {{"template", "side"}});
  CHECK_THAT(refusal([&] {
               rig.client().call("promote", {{"checkpoint", saved}, {"template", "side"}});
             }),
             Contains("deleted templates"));
  rig.client().release(outsider);
  const auto waiting = rig.client().submit("acquire", {{"checkpoint", saved}});
  const auto cancelled = rig.client().submit("acquire", {{"checkpoint", saved}});
  CHECK(eventually([&] { return rig.client().call("stats")["pools"].items().at(0)["waiting"].number() == 2; }));
  rig.client().call("cancel", {{"request", cancelled}});
  rig.client().release(second);
  CHECK_FALSE(rig.client().wait(waiting)["warm"].flag());
}

TEST_CASE("checkpoints have names and labels and owners") {
  Rig rig(cat("proxy_uids = [", getuid(), "]\ntemplates.default.warm = 1\ncheckpoints.max = 2"));
  Client& client = rig.client();
  const auto first = client.checkpoint(rig.box(), {"één", {{"step", "1"}}});
  CHECK_THAT(refusal([&] { client.checkpoint(rig.box(), {"één"}); }),
             Contains("conflict") && Contains(first.checkpoint));
  for (const char* bad : {"", "cp-1", "a\nb"})
    CHECK_THAT(refusal([&] { client.checkpoint(rig.box(), {bad}); }), Contains("bad_request"));
  const auto second = client.checkpoint(rig.box(), {{}, {{"step", "2"}}});
  CHECK_THAT(refusal([&] { client.checkpoint(rig.box()); }), Contains("no_space") && Contains("checkpoints.max"));
  CHECK(client.checkpoints({{{"step", "2"}}}).at(0).checkpoint == second.checkpoint);
  CHECK(client.checkpoints({.sandbox = "sb-other"}).empty());
  CHECK(client.checkpoints({.created_after_ms = first.created_ms}).size() == 1);
  CHECK_THAT(refusal([&] {
               client.call("acquire", {{"checkpoint", "één"}, {"template", "default"}});
             }),
             Contains("bad_request"));

  CHECK(client.call("list_checkpoints", {{"tenant", "b"}})["checkpoints"].items().empty());
  for (const char* op : {"acquire", "delete_checkpoint", "export_checkpoint"})
    CHECK(error_of([&] {
            client.call(op, {{"checkpoint", first.checkpoint}, {"tenant", "b"}});
          }).code == Code::not_found);
  for (const char* op : {"checkpoint", "fork", "pause", "resume"})
    CHECK(error_of([&] { rig.call(op, {{"tenant", "b"}}); }).code == Code::not_found);

  CHECK(error_of([&] { client.call("import_checkpoint", {{"tenant", "b"}}); }).code == Code::permission_denied);

  const auto cut_short = rig.submit("fork");
  client.release(rig.box());
  CHECK_THAT(refusal([&] { client.wait(cut_short); }), Contains("not_found") && Contains("was released"));
}

TEST_CASE("a promoted checkpoint has a warm pool that outlives it and the daemon") {
  Rig rig(cat("proxy_uids = [", getuid(), "]\ntemplates.default.warm = 1"));
  const std::string source = rig.client().acquire({{}, {}, {{"MODE", "fast"}}}).sandbox;
  rig.output_in(source, "echo ready >/state; sleep 500 >/dev/null 2>&1 & rm /bin/echo");
  rig.client().checkpoint(source, {"set up"});
  const auto promote = [&](const char* name) {
    rig.client().call("promote", {{"checkpoint", "set up"}, {"template", name}, {"warm", 1}});
  };
  CHECK(error_of([&] { promote("default"); }).code == Code::conflict);
  CHECK(error_of([&] { promote("No Good"); }).code == Code::bad_request);
  promote("mine");
  rig.client().call("delete_checkpoint", {{"checkpoint", "set up"}});
  rig.restart(SIGKILL);
  REQUIRE(rig.daemon().settle());

  const protocol::Acquired box = rig.client().acquire({{"mine"}});
  CHECK(box.warm);
  CHECK(rig.output_in(box.sandbox, "echo $MODE; cat /state; pgrep -c sleep") == "fast\nready\n1\n");
  CHECK(error_of([&] {
          rig.client().call("acquire", {{"template", "mine"}, {"tenant", "b"}});
        }).code == Code::not_found);
  CHECK(error_of([&] {
          rig.client().call("delete_template", {{"template", "default"}});
        }).code == Code::permission_denied);
  rig.client().call("delete_template", {{"template", "mine"}});
  CHECK(error_of([&] { rig.client().acquire({{"mine"}}); }).code == Code::not_found);
  CHECK(rig.output_in(rig.client().fork(box.sandbox).at(0), "cat /state") == "ready\n");
}

TEST_CASE_METHOD(Rig, "an export runs on a daemon that has nothing of its template") {
  Counter counter(client(), box());
  counter.next(box());
  output("echo kept >/file");
  client().checkpoint(box(), {"travels", {{"a", "1"}}});
  const std::string file = daemon().folder() / "export";
  const uint64_t size = client().export_checkpoint("travels", open_file(file, O_WRONLY | O_CREAT).get());
  CHECK(size == size_of(open_file(file, O_RDONLY)));

  // Its own template can never be built, as its cache is not a folder.
  const Daemon other("cache_dir = '/dev/null'\ntemplates.other.warm = 0");
  Client far = other.connect();
  const protocol::CheckpointInfo info = far.import_checkpoint(open_file(file, O_RDONLY).get());
  CHECK(info.name == "travels");
  CHECK(info.labels.at("a") == "1");
  const std::string copy = acquire_from(far, "travels");
  far.call("input", {{"sandbox", copy}, {"process", counter.process}, {"data", "\n"}});
  CHECK(far.call("exec", shell("read _ </dev/shm/done; cat /dev/shm/n /file", {{"sandbox", copy}}))["stdout"].text() ==
        "2\nkept\n");
  CHECK(far.checkpoint(copy).size < 4 * kMiB);

  REQUIRE(truncate(file.c_str(), 2 * kMiB) == 0);
  CHECK_THAT(refusal([&] { far.import_checkpoint(open_file(file, O_RDONLY).get(), {"cut"}); }),
             Contains("corrupt") && Contains("cut short"));
  CHECK(far.checkpoints().size() == 2);
}

}  // namespace
}  // namespace sandpool::testing
