// Volumes: many readers or one writer, what outlives a sandbox, and what each kind of save does with them.
#include <thread>

#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

Value mount(const char* volume, const char* path, bool read_only) {
  return Map{{"volume", volume}, {"path", path}, {"read_only", read_only}};
}

bool swaps_disks() { return require_backend()->swaps_disks(); }

struct Volumes : Terminal {
  explicit Volumes(const std::string& config = "")
      : Terminal(config + "\ntemplates.default = {warm = 1, memory = '256MiB'}") {
    REQUIRE(bash("mkdir -p 'da ta/sub'; echo one >'da ta/sub/é'; ln -s sub/é 'da ta/link'; "
                 "sandpool volume create data --from 'da ta' --size 64M") == "data\n");
  }

  std::string acquire(Array volumes, Map more = {}) {
    more.emplace_back("volumes", std::move(volumes));
    return client().call("acquire", std::move(more))["sandbox"].text();
  }
  std::string writer(Map more = {}) { return acquire({mount("data", "/data", false)}, std::move(more)); }
  std::string reader(Map more = {}) { return acquire({mount("data", "/data", true)}, std::move(more)); }
  std::string read(const std::string& script) {
    return bash(cat("sandpool run -v data:/d:ro -w /d -- sh -c '", script, "'"));
  }
  std::string checkpoint(const std::string& sandbox) {
    return client().call("checkpoint", {{"sandbox", sandbox}})["checkpoint"].text();
  }
  /// By the host's own tool, after its journal has been played.
  void check_image() {
    CHECK_THAT(bash(cat("cp --sparse=always '", daemon().folder() / "state",
                        "'/volumes/*/image copy; chmod u+w copy; "
                        "/sbin/e2fsck -p -E journal_only copy; /sbin/e2fsck -fn copy 2>&1 | grep -v "
                        "'Free\\|lost+found\\|Fix? no\\|Create? no' |"
                        "grep -c '? no'")),
               Catch::Matchers::EndsWith("0\n"));
  }
};

void require_disks() {
  if (!has_own_kernel()) skip("gVisor cannot write to a volume");
}

TEST_CASE_METHOD(Volumes, "many sandboxes read one volume and so do their forks and checkpoints") {
  REQUIRE(daemon().settle());
  const Value first = client().call("acquire", {{"volumes", Array{mount("data", "/data/", true)}}, {"user", "user"}});
  const std::string sandbox = first["sandbox"].text();
  CHECK(first["warm"].flag() == (swaps_disks() || !has_own_kernel()));
  CHECK(output_in(sandbox, "cat /data/link; stat -c %U /data/sub; touch /data/x 2>&1 | grep -c Read-only") ==
        "one\nuser\n1\n");
  const std::string other = reader();
  if (has_own_kernel()) {
    sh_in(other,
          "mount -o remount,rw /data; for d in /dev/vd[ef]; do blockdev --setrw $d; echo x | dd of=$d seek=2 "
          "conv=fsync; done");
  }
  const std::string saved = checkpoint(sandbox);
  const std::string copy = client().fork(sandbox).at(0);
  CHECK(output_in(copy, "cat /data/sub/é") == "one\n");
  CHECK(listing(copy)["volumes"] == Value(Array{mount("data", "/data", true)}));
  CHECK_THAT(bash("sandpool volume ls; sandpool volume rm data"),
             Contains("64 MiB") && Contains("being read by 3 sandboxes"));
  CHECK_THAT(refusal([&] { writer(); }), Contains(has_own_kernel() ? "being read by 3" : "QEMU, Firecracker or Cloud"));
  CHECK_THAT(bash("sandpool promote " + saved + " t"), Contains("has volumes"));
  CHECK(bash(cat("sandpool run -c ", saved, " -v none -- ls /data")).empty());
  for (const std::string& one : {sandbox, other, copy}) client().release(one);

  // The export names the volume, and has none of it.
  CHECK_THAT(bash(cat("sandpool export ", saved,
                      " file; sandpool import file --name again >/dev/null; sandpool volume rm data; "
                      "sandpool run -c again -- true")),
             Contains("you have no volume 'data'"));
  CHECK(bash("echo two >'da ta/sub/é'; sandpool volume create data --from 'da ta'; sandpool run -c again -- cat "
             "/data/link") == "data\ntwo\n");
}

TEST_CASE_METHOD(Volumes, "a volume has one writer and keeps what that wrote through a release and a crash") {
  require_disks();
  CHECK(bash("sandpool run -u user -v data:/out -- sh -c 'echo unsynced >/out/run'").empty());
  CHECK(read("cat run; stat -c %U run; ls") == "unsynced\nroot\nlink\nrun\nsub\n");

  const std::string sandbox = writer({{"detached", true}});
  for (const bool read_only : {true, false}) {
    CHECK_THAT(refusal([&] { acquire({mount("data", "/data", read_only)}); }),
               Contains(sandbox + " may write to volume data"));
  }
  CHECK_THAT(refusal([&] { client().fork(sandbox); }), Contains("one writer at a time"));
  CHECK_THAT(sh_in(sandbox, "head -c 80M /dev/zero >/data/big; rm /data/big").err.data, Contains("No space left"));
  output_in(sandbox,
            "(exec 3>/data/open; echo before >&3; until [ -e /go ]; do sleep 0.1; done; echo after >&3; touch /done) "
            ">/dev/null 2>&1 &");
  for (const int signal : {SIGKILL, SIGTERM}) {
    restart(signal);
    CHECK_THAT(refusal([&] { writer(); }), Contains(sandbox));
  }
  output_in(sandbox,
            "touch /go; until [ -e /done ]; do sleep 0.1; done; seq 50000 >/data/synced; sync /data/synced /data/open");
  REQUIRE(kill(static_cast<pid_t>(listing(sandbox)["host_pid"].number()), SIGKILL) == 0);
  REQUIRE(eventually([&] { return listing(sandbox).is_nil(); }));
  check_image();
  CHECK(read("cat open; wc -l <synced") == "before\nafter\n50000\n");
}

TEST_CASE_METHOD(Volumes, "a restore neither rolls a volume back nor writes to it from what the guest remembers") {
  require_disks();
  const std::string sandbox = writer();
  output_in(sandbox,
            "echo old >/data/file; echo old >/own; (cd /data; while echo x >>log && touch $(date +%N); do sleep 0.02; "
            "done; touch /cut) >/dev/null 2>&1 &");
  const std::string saved = checkpoint(sandbox);
  output_in(sandbox, "echo new >/data/file; echo new >/own; mkdir /data/later; cp -r /etc/apt /data/later");
  const auto restore = [&](bool from_disk) {
    client().call("restore", {{"sandbox", sandbox}, {"checkpoint", saved}, {"from_disk", from_disk}});
  };
  if (swaps_disks()) {
    restore(false);
    output_in(sandbox, "until [ -e /cut ]; do sleep 0.1; done");
  } else {
    CHECK_THAT(refusal([&] { restore(false); }), Contains("QEMU or Firecracker"));
    restore(true);
  }
  CHECK(output_in(sandbox, "cat /own /data/file; ls /data/later; echo newer >/data/file") == "old\nnew\napt\n");
  CHECK_THAT(refusal([&] { client().call("acquire", {{"checkpoint", saved}}); }), Contains("may write"));
  client().release(sandbox);

  const std::string later = reader({{"checkpoint", saved}});
  CHECK(output_in(later, "cat /data/file; diff -r /etc/apt /data/later/apt") == "newer\n");
  const std::string of_reader = checkpoint(later);
  client().release(later);
  CHECK(bash("sandpool run -v data:/d -- sh -c 'echo newest >/d/file'; sandpool run -c " + of_reader +
             " -- cat /data/file") == "newest\n");
  check_image();
}

TEST_CASE("a writer keeps its open files on disk after a restore that was refused and no volume has two") {
  require_disks();
  Volumes rig("parking.paused_after = '1s'");
  const std::string sandbox = rig.writer({{"detached", true}});
  rig.output_in(
      sandbox,
      "(exec 3>/data/open; until [ -e /go ]; do sleep 0.1; done; echo kept >&3; touch /done) >/dev/null 2>&1 &");
  const std::string failing = "warm = 0\nspare = 0\nmemory = '128M'\nafter_copy = 'test ! -e /fail'";
  write_text(rig.work / "failing.toml", failing);
  const std::string saved = rig.bash(
      "sandpool template build -q failing.toml >/dev/null; sandpool acquire -t failing --name f >/dev/null; "
      "sandpool exec -n f touch /fail; sandpool checkpoint f --name c >/dev/null; sandpool release f >/dev/null; "
      "sandpool template rm failing >/dev/null; printf c");
  const Map restore{{"sandbox", sandbox}, {"checkpoint", swaps_disks() ? saved : rig.checkpoint(sandbox)}};
  CHECK_THAT(refusal([&] { rig.client().call("restore", restore); }),
             Contains(swaps_disks() ? "after_copy" : "QEMU or Firecracker"));
  for (int round = 0; round < 2; ++round) {
    rig.client().call("pause", {{"sandbox", sandbox}});
    REQUIRE(eventually([&] { return rig.listing(sandbox)["on_disk"].flag(); }));
    rig.output_in(sandbox, "true");
  }
  rig.output_in(sandbox, "touch /go; until [ -e /done ]; do sleep 0.1; done; head -c 40M /dev/zero >/data/unsynced");

  // Its end does not wait for it to write its files out, so the next reader must.
  rig.client().call("set_ttl", {{"sandbox", sandbox}, {"ttl_ms", 1}});
  REQUIRE(eventually([&] { return rig.listing(sandbox).is_nil(); }));
  CHECK(rig.read("cat open; wc -c <unsynced") == "kept\n41943040\n");
  rig.check_image();
}

/// One whose machine was dying at a crash is listed until the next daemon has tried to reach it.
bool has_survived(Volumes& rig, const std::string& sandbox) {
  try {
    const std::string said = rig.output_in(sandbox, "echo here");
    CHECK(said == "here\n");
    return true;
  } catch (const Failure& failure) {
    if (failure.error().code != Code::sandbox_lost && failure.error().code != Code::not_found) throw;
    return false;
  }
}

TEST_CASE("a volume stays whole if the daemon dies while its writer is restored or woken") {
  require_disks();
  Volumes rig("parking.paused_after = '1s'");
  const bool wakes = GENERATE(false, true);
  std::string written;
  for (const int wait_ms : {40, 120, 300}) {
    const std::string sandbox = rig.writer({{"detached", true}});
    const std::string saved = wakes ? "" : rig.checkpoint(sandbox);
    const auto write = [&] {
      rig.output_in(sandbox, "echo line >>/data/log; cp -r /etc/apt $(mktemp -dp /data); sync");
      written += "line\n";
    };
    write();
    if (wakes) {
      rig.client().call("pause", {{"sandbox", sandbox}});
      REQUIRE(eventually([&] { return rig.listing(sandbox)["on_disk"].flag(); }));
      rig.client().submit("exec", shell("cp -r /etc/apt $(mktemp -dp /data); sync", {{"sandbox", sandbox}}));
    } else {
      rig.client().submit("restore", {{"sandbox", sandbox}, {"checkpoint", saved}, {"from_disk", !swaps_disks()}});
    }
    rig.client().call("ping");
    std::this_thread::sleep_for(Millis(wait_ms));
    rig.restart(SIGKILL);
    // It may be lost, but it must not go on with what it remembers of a volume that has changed.
    if (has_survived(rig, sandbox)) {
      write();
      rig.client().release(sandbox);
    }
    CHECK(rig.read("cat log") == written);
    rig.check_image();
  }
}

TEST_CASE("a volume is its owner's and counts towards the quota of storage and a sandbox can have several") {
  Volumes rig(cat("quota.storage = '256MiB'\nproxy_uids = [", geteuid(), "]"));
  CHECK_THAT(rig.bash("sandpool volume create big --size 200M"), Contains("your quota of storage is 256 MiB"));
  CHECK_THAT(rig.bash("head -c 20M /dev/urandom >'da ta/big'; sandpool volume create tight --from 'da ta' --size 16M"),
             Contains("larger size"));
  CHECK_THAT(rig.bash("sandpool volume create data"), Contains("already"));
  CHECK_THAT(rig.bash("sandpool --tenant ann run -v data:/d:ro true"), Contains("you have no volume 'data'"));
  CHECK_THAT(rig.bash("sandpool run -v data:/proc/x:ro true"), Contains("needs its own /proc"));
  CHECK_THAT(rig.bash("sandpool run -v ./data:/d true"), Contains("--workspace"));
  const char* mode = has_own_kernel() ? "rw" : "ro";
  CHECK(rig.bash(cat("for v in a b c d; do sandpool volume create $v --size 16M >/dev/null; done; sandpool run "
                     "--workspace 'da ta' "
                     "-v data:/workspace/in:ro -v a:/a:ro -v b:/b:ro -v c:/c:",
                     mode, " -v d:/d:", mode, " -- sh -c 'cat in/link; touch /a/x /b/x /c/x /d/x 2>&1 | wc -l'")) ==
        (has_own_kernel() ? "one\n2\n" : "one\n4\n"));
  if (has_own_kernel()) {
    CHECK(rig.bash("sandpool run -v a:/a -- sh -c 'mkdir /a/d; chown -R user /a'; sandpool run -v a:/a -u user -- stat "
                   "-c %U /a/d") == "user\n");
  }
  rig.restart(SIGTERM);
  CHECK(rig.bash("sandpool volume rm a b c; sandpool volume ls | cut -d' ' -f1") == "VOLUME\nd\ndata\n");
}

}  // namespace
}  // namespace sandpool::testing
