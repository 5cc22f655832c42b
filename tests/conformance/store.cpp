// What the store does about damage, other hosts, full disks, crashes and the loss of power.
#include "store/store.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mount.h>

#include <filesystem>
#include <thread>

#include "store/manifest_writer.h"
#include "tests/conformance/own_disk.h"

namespace sandpool::testing {
namespace {

std::string blobs_of(const Daemon& daemon) { return daemon.folder() / "state/checkpoints/blobs/"; }

std::vector<std::string> own_blobs(const Daemon& daemon) {
  std::vector<std::string> names = names_in(blobs_of(daemon));
  std::erase_if(names, [](const std::string& name) { return name.starts_with("base-"); });
  return names;
}

std::string run_from(Client& client, const std::string& checkpoint, const std::string& script) {
  return client.call("run", shell(script, {{"checkpoint", checkpoint}}))["stdout"].text();
}

TEST_CASE_METHOD(Rig, "a damaged checkpoint is refused by name and its sandbox is untouched") {
  output("head -c 1M /dev/urandom >/data; echo then >/note");
  const std::string saved = client().checkpoint(box(), {"fragile"}).checkpoint;
  CHECK(run_from(client(), saved, "cat /note") == "then\n");
  output("echo now >/note");
  const std::string pack = blobs_of(daemon()) + own_blobs(daemon()).at(0);
  const std::string whole = read_text(pack);
  std::string flipped = whole;
  flipped[whole.size() / 2] ^= 1;
  write_text(pack, flipped);
  const std::string child = client().checkpoint(box()).checkpoint;  // it builds on none of that
  for (const std::string& damaged : {flipped, whole.substr(0, whole.size() - 1), std::string("something else")}) {
    write_text(pack, damaged);
    CHECK_THAT(refusal([&] { client().restore(box(), "fragile"); }),
               Contains("corrupt") && Contains(saved) && Contains("fragile"));
    CHECK(output("cat /note") == "now\n");
  }
  CHECK_THAT(refusal([&] {
               client().call("export_checkpoint", {{"checkpoint", saved}});
             }),
             Contains("corrupt") && Contains(saved));
  CHECK(run_from(client(), child, "wc -c </data") == "1048576\n");
  write_text(pack, whole);
  CHECK(run_from(client(), saved, "cat /note") == "then\n");
}

TEST_CASE_METHOD(Rig, "a saved sandbox whose record is damaged is kept and refused by name") {
  const std::string sandbox = client().acquire({{.detached = true}}).sandbox;
  restart(SIGTERM, [&] {
    const std::string folder = daemon().folder() / "state/checkpoints";
    const std::string record = store::encode(store::Store(folder, 1 * kGiB).open(sandbox).record);
    std::string catalogue = read_text(folder + "/catalogue.db");
    catalogue.at(catalogue.find(record.substr(0, 16))) ^= 1;
    write_text(folder + "/catalogue.db", catalogue);
  });
  CHECK_THAT(refusal([&] {
               client().call("resume", {{"sandbox", sandbox}});
             }),
             Contains("corrupt") && Contains(sandbox));
  client().release(sandbox);
}

TEST_CASE("a checkpoint needs nothing of the cache that its template came from") {
  const TempFolder cache;
  require_backend();
  std::filesystem::create_directory_symlink(default_cache_dir() + "/images", cache / "images");
  Rig rig("templates.default = {warm = 0, warmup = []}", {"--cache-dir", cache.path()});
  rig.output("echo kept >/note");
  std::filesystem::remove_all(cache / "snapshots");
  const std::string saved = rig.client().checkpoint(rig.box()).checkpoint;
  rig.restart(SIGTERM);  // which builds the template again
  CHECK(run_from(rig.client(), saved, "cat /note") == "kept\n");
}

TEST_CASE_METHOD(Rig, "memory from another VMM is refused and its disk can be booted") {
  output(
      "sleep 500 >/dev/null 2>&1 & mkdir /work; head -c 1M /dev/urandom >/work/data; md5sum /work/data >/sum; rm "
      "/usr/bin/jq");
  const std::string saved = client().checkpoint(box()).checkpoint;
  restart(SIGTERM, [&] {
    store::Store store(daemon().folder() / "state/checkpoints", 1 * kGiB);
    const store::Entry entry = store.open(saved);
    store::Hardware older = entry.manifest->hardware;
    older.traits.release = "0.1";
    store.put(entry.record,
              store::ManifestWriter(store, store::ManifestWriter::Purpose::checkpoint, entry.manifest).finish(older));
  });
  output("echo now >/note");
  const std::string why = refusal([&] { client().restore(box(), saved); });
  CHECK_THAT(why, Contains("incompatible") && Contains(saved) && Contains(" 0.1 "));
  CHECK(output("cat /note") == "now\n");
  const auto from_disk = [&] { call("restore", {{"checkpoint", saved}, {"from_disk", true}}); };
  if (!has_own_kernel()) {
    CHECK_THAT(refusal(from_disk), Contains("unsupported") && Contains("no disk"));
    return;
  }
  CHECK_THAT(why, Contains("from_disk"));
  from_disk();
  CHECK(
      output("md5sum --quiet -c /sum; ls /note /usr/bin/jq 2>/dev/null; pgrep sleep; echo new >/work/new; hostname") ==
      box() + "\n");
  CHECK(run_from(client(), client().checkpoint(box()).checkpoint, "cat /work/new") == "new\n");
}

TEST_CASE_METHOD(Rig, "a file that is replaced safely is old or new in a boot from a saved disk") {
  if (!has_own_kernel()) skip("this back end boots no disks");
  // The data makes the checkpoint slow enough for many rounds to follow the sync that it begins with.
  start(R"(head -c 30M /dev/urandom >/data; exec python3 -c '
import itertools, os, time
for version in itertools.count():
    with open("/new", "wb") as file:
        file.write(b"%15d\n" % version * 8192)
        file.flush()
        os.fsync(file.fileno())
    os.rename("/new", "/file")
    time.sleep(0.005)
    if version == 0:
        print(flush=True)')");
  std::array<std::string, 3> checkpoints;
  for (std::string& one : checkpoints) one = client().checkpoint(box()).checkpoint;
  client().release(box());  // or its writer would take the CPU from the boots
  for (const std::string& one : checkpoints) {
    const Map from_disk{{"checkpoint", one}, {"from_disk", true}};
    const Value lines = client().call("run", shell("uniq -c /file | cut -c -8", from_disk))["stdout"];
    CHECK(lines.text() == "   8192 \n");
  }
}

TEST_CASE_METHOD(Rig, "no VMM can write to the memory of a template or a checkpoint") {
  if (!has_own_kernel()) skip("this back end maps no shared memory");
  for (const std::string& sandbox : {box(), client().fork(box()).at(0)}) {
    // A fork has only the mapping, so the daemon's descriptor stands in for it.
    const bool forked =
        sandbox == box() && client().call("stats")["pools"].items().at(0)["fork_server"]["in_use"].flag();
    const std::string files = cat("/proc/", forked ? daemon().pid() : listing(sandbox)["host_pid"].number(), "/fd/");
    size_t found = 0;
    for (const std::string& fd : names_in(files)) {
      std::error_code closed;
      if (!std::filesystem::read_symlink(files + fd, closed).string().starts_with("/memfd:sandpool-memory")) continue;
      CHECK(pwrite(open_file(files + fd, O_RDWR).get(), "x", 1, 0) == -1);
      ++found;
    }
    CHECK(found > 0);
  }
}

TEST_CASE("the quota refuses a checkpoint and a deletion makes room") {
  Rig rig("templates.default.warm = 1\ncheckpoints.quota = '64MiB'");
  rig.output("head -c 32M /dev/urandom >/dev/shm/data");
  rig.client().checkpoint(rig.box());
  CHECK(rig.client().checkpoint(rig.box()).size < 2 * kMiB);
  rig.output("dd if=/dev/urandom of=/dev/shm/data bs=1M count=36 conv=notrunc iflag=fullblock");
  CHECK_THAT(refusal([&] { rig.client().checkpoint(rig.box()); }),
             Contains("no_space") && Contains("checkpoints.quota"));
  for (const auto& one : rig.client().checkpoints())
    rig.client().call("delete_checkpoint", {{"checkpoint", one.checkpoint}});
  CHECK(eventually([&] { return rig.stored("bytes") < 1 * kMiB; }));
  CHECK_FALSE(rig.client().checkpoint(rig.box()).parent);
}

TEST_CASE_METHOD(OwnDisk, "a host disk that is full fails the checkpoint and leaves the sandbox running") {
  mount_small();
  const std::string earlier = rig->client().checkpoint(rig->box()).checkpoint;
  const std::string spare = rig->client().checkpoint(rig->box()).checkpoint;
  const std::string sum = rig->output("head -c 24M /dev/urandom >/dev/shm/data; md5sum </dev/shm/data");
  REQUIRE(rig->daemon().settle(1));
  const std::vector<std::string> before = own_blobs(rig->daemon());
  for (const uint64_t room : {20 * kMiB, uint64_t{0}}) {
    fill(room);
    CHECK_THAT(refusal([&] { rig->client().checkpoint(rig->box()); }), Contains("no_space"));
    CHECK(rig->output("md5sum </dev/shm/data") == sum);
    CHECK(own_blobs(rig->daemon()) == before);
  }
  rig->client().call("delete_checkpoint", {{"checkpoint", spare}});
  make_room();
  CHECK(run_from(rig->client(), rig->client().checkpoint(rig->box()).checkpoint, "md5sum </dev/shm/data") == sum);
  CHECK(rig->client().checkpoints().at(0).checkpoint == earlier);
}

TEST_CASE_METHOD(OwnDisk, "what is acknowledged survives a loss of power") {
  const TempFolder place;
  const auto attach = [&] { io::run_tool({{"/bin/mount", "-o", "loop,commit=600", place / "disk", state}}); };
  rig->restart(SIGTERM, [&] {
    try {
      io::run_tool({{find_program("mke2fs").value(), "-q", "-t", "ext4", place / "disk", "1G"}});
      attach();
    } catch (const Failure& failure) {
      std::filesystem::remove_all(place.path());
      rig.reset();
      skip(cat("no loop device: ", failure.what()));
    }
  });
  const std::string paused = rig->client().acquire({{.detached = true}}).sandbox;
  rig->output_in(paused, "echo one >/note");
  const std::string deleted = rig->client().checkpoint(paused).checkpoint;
  rig->output_in(paused, "echo two >>/note");
  const std::string kept = rig->client().checkpoint(paused).checkpoint;
  rig->client().call("delete_checkpoint", {{"checkpoint", deleted}});
  rig->output_in(paused, "echo three >>/note");
  rig->client().call("pause", {{"sandbox", paused}});

  const pid_t supervisor = rig->supervisor();

  // ext4 stops at once, and writes neither its journal nor any data.
  constexpr unsigned long kShutDown = _IOR('X', 125, uint32_t);
  const uint32_t without_flushing = 2;
  REQUIRE(ioctl(open_file(state, O_RDONLY).get(), kShutDown, &without_flushing) == 0);
  rig->restart(SIGKILL, [&] {
    kill(supervisor, SIGKILL);
    REQUIRE(eventually([&] { return umount(state.c_str()) == 0; }));
    attach();
  });
  CHECK(rig->client().checkpoints().size() == 1);
  CHECK(run_from(rig->client(), kept, "cat /note") == "one\ntwo\n");
  CHECK(rig->output_in(paused, "cat /note") == "one\ntwo\nthree\n");
}

/// Kills the daemon at a seeded share of the time that the op took when it was left alone.
class Crashes : public Rig {
 public:
  Crashes() : Rig("templates.default = {warm = 0, spare = 0}") {}

  /// Whether it was acknowledged. The first of each op runs to its end.
  bool interrupt(const std::string& op, Map arguments) {
    const TimePoint start = Clock::now();
    const auto request = client().submit(op, std::move(arguments));
    if (!usual_.contains(op)) {
      client().wait_until([&] { return client().done(request); });
      usual_[op] = Clock::now() - start;
    } else {
      client().call("ping");
      std::this_thread::sleep_until(start + usual_[op] * dice.below(130) / 100);
    }
    daemon().stop(SIGKILL);
    bool acknowledged = true;
    try {
      client().wait(request);
    } catch (const Failure& failure) {
      REQUIRE(failure.error().code == Code::unavailable);
      acknowledged = false;
    }
    std::printf("%s was %s\n", op.c_str(), acknowledged ? "acknowledged" : "cut off");
    restart(SIGKILL);
    return acknowledged;
  }

  Dice dice{7};

 private:
  std::map<std::string, Clock::duration> usual_;
};

TEST_CASE_METHOD(Crashes, "nothing acknowledged is lost when the daemon is killed at seeded points") {
  const auto names = [&] {
    std::set<std::string> listed;
    for (const auto& one : client().checkpoints()) listed.insert(one.name.value());
    return listed;
  };
  std::set<std::string> kept{"0"};
  output("echo 0 >/note");
  client().checkpoint(box(), {"0"});
  const std::string rounds = environment("SANDPOOL_TEST_KILLS");
  for (int round = 1; round <= (rounds.empty() ? 15 : std::stoi(rounds)); ++round) {
    CAPTURE(round);
    const std::string name = cat(round);
    const std::string earlier = *std::next(kept.begin(), static_cast<long>(dice.below(kept.size())));
    const std::string sandbox = client().acquire({{.checkpoint = earlier, .detached = true}}).sandbox;
    CHECK(output_in(sandbox, cat("cat /note; echo ", name, " >/note; head -c 1M /dev/urandom >/data")) ==
          earlier + "\n");
    if (round % 3 == 1) {
      const bool acknowledged = interrupt("checkpoint", {{"sandbox", sandbox}, {"name", name}});
      if (acknowledged || names().contains(name)) kept.insert(name);
    } else if (round % 3 == 2) {
      client().checkpoint(sandbox, {name});
      kept.insert(name);
      if (interrupt("delete_checkpoint", {{"checkpoint", earlier}}) || !names().contains(earlier)) kept.erase(earlier);
    } else {
      const bool acknowledged = interrupt("pause", {{"sandbox", sandbox}});
      const bool paused = listing(sandbox)["state"].text() == "paused";
      CHECK((paused || !acknowledged));
      CHECK(stored("sandboxes") == (paused ? 1 : 0));
    }
    CHECK(output_in(sandbox, "cat /note") == name + "\n");
    client().release(sandbox);
    REQUIRE(names() == kept);
  }
  for (const std::string& name : kept) {
    CHECK(run_from(client(), name, "cat /note") == name + "\n");
    client().call("delete_checkpoint", {{"checkpoint", name}});
  }
  CHECK(eventually([&] { return own_blobs(daemon()).empty(); }));
}

}  // namespace
}  // namespace sandpool::testing
