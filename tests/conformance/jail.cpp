// Real machines in their jails: what they have, what they are limited to, and a host that lacks a layer.
#include <grp.h>
#include <linux/landlock.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <filesystem>
#include <regex>

#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

void require_layer(Rig& rig, const char* layer) {
  const Value why = rig.client().call("stats")["missing_layers"][layer];
  if (why.is_nil()) return;
  rig.daemon().stop(SIGTERM);
  skip(cat("the jail lacks ", layer, ": ", why.text()));
}

std::string process_of(Rig& rig, const std::string& sandbox) {
  return cat("/proc/", rig.listing(sandbox)["host_pid"].number());
}

jail::Controller cgroup_of(Rig& rig, const std::string& layer) {
  const std::string membership = read_text(process_of(rig, rig.box()) + "/cgroup");
  return jail::locate_controllers(read_text("/proc/self/mountinfo"), membership).at(layer);
}

/// A setting of the sandbox's cgroup, which the two versions name differently.
std::string cgroup_setting(Rig& rig, const std::string& layer, const char* in_version_2, const char* in_version_1) {
  const auto own = cgroup_of(rig, layer);
  return read_text(cat(own.folder, "/", own.unified ? in_version_2 : in_version_1));
}

std::string status_line(const std::string& process, const std::string& name) {
  const std::string status = read_text(process + "/status");
  const size_t start = status.find(cat("\n", name, ":")) + name.size() + 2;
  return std::string(trim(status.substr(start, status.find('\n', start) - start)));
}

// The other tests skip where the jail says that it lacks a layer, and a layer that is broken looks just the same.
TEST_CASE("the jail has every layer that other programs can use on this host") {
  const auto works = [](const std::string& script) {
    return io::run_tool({{"/bin/sh", "-c", script + " >/dev/null 2>&1; echo $?"}, {"PATH=/usr/bin:/bin"}}) == "0\n";
  };
  const Config config;
  const std::string apart = "unshare --mount --pid --ipc --uts --net --cgroup --fork --mount-proc";
  const uint32_t uid = config.jail.first_uid;
  std::map<std::string, bool> offered{
      {"namespaces", works(apart + " --map-root-user true")},
      {"uid", works(cat(apart, " setpriv --clear-groups --reuid ", uid, " --regid ", uid, " unshare --user true"))},
      {"landlock", syscall(SYS_landlock_create_ruleset, nullptr, 0, LANDLOCK_CREATE_RULESET_VERSION) > 0},
      {"seccomp", read_text("/proc/self/status").find("\nSeccomp_filters:") != std::string::npos}};
  // Version 2 also depends on who else is in the cgroup.
  for (const auto& [layer, own] :
       jail::locate_controllers(read_text("/proc/self/mountinfo"), read_text("/proc/self/cgroup")))
    offered[layer] = layer != "io" && !own.unified && access(own.folder.c_str(), W_OK) == 0;

  jail::Jail jail(config);
  jail.claim_cgroups();
  for (const auto& [layer, why] : jail.missing_layers()) {
    INFO(layer << ": " << why);
    CHECK_FALSE(offered[layer]);
  }
}

TEST_CASE("each VMM has a jail of its own") {
  if (!has_own_kernel()) skip("gVisor keeps its own confinement");
  // Root is often in no group, and then a VMM would have none to leave.
  if (const gid_t group = 0; geteuid() == 0) setgroups(1, &group);
  Rig rig;
  require_layer(rig, "namespaces");
  const std::string one = process_of(rig, rig.box());
  const std::string other = process_of(rig, rig.client().acquire().sandbox);
  using std::filesystem::read_symlink;
  for (const char* kind : {"/ns/user", "/ns/mnt", "/ns/pid", "/ns/ipc", "/ns/uts", "/ns/net", "/ns/cgroup"}) {
    CHECK(
        std::set{read_symlink(one + kind), read_symlink(other + kind), read_symlink(cat("/proc/self", kind))}.size() ==
        3);
  }
  for (const char* set : {"CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"})
    CHECK(status_line(one, set) == "0000000000000000");
  CHECK(status_line(one, "NoNewPrivs") == "1");
  CHECK(std::regex_search(read_text(one + "/limits"), std::regex("Max core file size +0 +0 ")));
  if (rig.client().call("stats")["missing_layers"]["pids"].is_nil())
    CHECK(cgroup_setting(rig, "pids", "pids.max", "pids.max") == "130\n");
  if (rig.client().call("stats")["missing_layers"]["uid"].is_nil()) {
    for (const char* id : {"Uid", "Gid"})
      CHECK(std::set{status_line(one, id), status_line(other, id), status_line("/proc/self", id)}.size() == 3);
    CHECK(status_line(one, "Groups").empty());
  }
  const std::string root = one + "/root";
  if (rig.client().call("stats")["pools"].items().at(0)["fork_server"]["in_use"].flag()) {
    CHECK_THAT(read_text(one + "/mounts"), Catch::Matches("empty / tmpfs ro,.*\n"));
  } else {
    for (const std::string& absent :
         {std::string("/etc/passwd"), std::string("/bin/sh"), rig.daemon().socket(), default_cache_dir()})
      CHECK_FALSE(std::filesystem::exists(root + absent));
    CHECK(names_in(root + (rig.daemon().folder() / "state/sandboxes")) == std::vector{rig.box()});
  }
  for (const std::string& fd : names_in(one + "/fd")) {
    std::error_code closed;
    const std::string target = read_symlink(cat(one, "/fd/", fd), closed);
    CHECK_THAT(target,
               !Contains("io_uring") && !Contains("cgroup") && !Contains("sandpool-plan") && !Contains("checkpoints"));
  }
}

TEST_CASE("a sandbox gets no more of the CPU than its limit") {
  Rig rig("jail.cpu_percent = 60\ntemplates.default.warm = 0");
  require_layer(rig, "cpu");
  const auto used = [&] { return Millis(rig.listing(rig.box())["cpu_ms"].number()); };
  // A busy host would hold it back as well, so the time alone proves little.
  CHECK_THAT(cgroup_setting(rig, "cpu", "cpu.max", "cpu.cfs_quota_us"), Equals("60000 100000\n") || Equals("60000\n"));
  const TimePoint start = Clock::now();
  const Millis before = used();
  rig.start("echo; while :; do :; done & while :; do :; done");
  REQUIRE(eventually([&] { return used() - before > Millis(2000); }));
  CHECK(elapsed(start) > Millis(2000) * 100 / 60 - Millis(300));
}

TEST_CASE("a sandbox writes no faster than its disk's limit") {
  if (!has_own_kernel()) skip("its disk is in memory");
  Rig rig("jail.disk_rate = '16MiB'\ntemplates.default.warm = 0");
  rig.box();
  const TimePoint start = Clock::now();
  rig.output("dd if=/dev/zero of=/file bs=1M count=40 conv=fsync");
  CHECK(elapsed(start) > std::chrono::seconds(2));
  // Either limit could have done that alone, and so could a slow emulator.
  if (require_backend()->name() == "qemu") {
    CHECK_THAT(read_text(process_of(rig, rig.box()) + "/cmdline"),
               Contains(cat(R"("bps-total":)", 16 * kMiB, R"(,"iops-total":50000)")) && Contains("driver=throttle"));
  }
  if (!rig.client().call("stats")["missing_layers"]["io"].is_nil()) return;
  for (const char* file : {"blkio.throttle.read_bps_device", "blkio.throttle.write_bps_device"})
    CHECK_THAT(cgroup_setting(rig, "io", "io.max", file), Contains(cat(16 * kMiB)));
  for (const char* file : {"blkio.throttle.read_iops_device", "blkio.throttle.write_iops_device"})
    CHECK_THAT(cgroup_setting(rig, "io", "io.max", file), Contains("50000"));
}

TEST_CASE("a jailed VMM can zero a range of its disk") {
  if (!has_own_kernel()) skip("its disk is in memory");
  Rig rig("templates.default = {warm = 0, disk = '64M'}");
  // The file system does not use that range yet. The guest's kernel hides a failure, by writing zeros itself.
  rig.output("blkdiscard --force --zeroout --offset 60MiB --length 1MiB /dev/$(ls /proc/fs/ext4)");
  CHECK_THAT(rig.output("dmesg"), !Contains("WRITE_ZEROES"));
}

TEST_CASE_METHOD(Rig, "a machine that Linux kills at its limit on memory says so") {
  require_layer(*this, "memory");
  output("true");
  const auto own = cgroup_of(*this, "memory");
  REQUIRE_THAT(base_name(own.folder), StartsWith(cat("sandpool-", supervisor(), "-")));
  const uint64_t copies = require_backend()->name() == "qemu" ? 2 : 3;
  const uint64_t memory = listing(box())["memory"].number();
  CHECK(std::stoull(cgroup_setting(*this, "memory", "memory.max", "memory.limit_in_bytes")) ==
        (has_own_kernel() ? copies * memory + 384 * kMiB : 2 * memory + 8 * kGiB + 256 * kMiB));
  if (read_text("/proc/swaps").find("\n/") != std::string::npos) skip("this host would swap instead");
  const uint64_t used =
      std::stoull(read_text(own.folder + (own.unified ? "/memory.current" : "/memory.usage_in_bytes")));
  write_text(own.folder + (own.unified ? "/memory.max" : "/memory.limit_in_bytes"), cat(used + 16 * kMiB));
  CHECK_THAT(refusal([&] { sh("python3 -c 'import time; held = b\"x\" * (150 << 20); time.sleep(60)'"); }),
             Contains("sandbox_lost") && Contains("wanted more of the host's memory"));
}

TEST_CASE("a step of the jail that fails stops the launch") {
  if (!has_own_kernel()) skip("gVisor keeps its own confinement");
  const TempFolder folder;
  write_text(folder / "needed", "");
  Rig rig(cat("jail.readable = ['", folder / "needed", "']\ntemplates.default = {warm = 0, spare = 0}",
              forks_under_test() ? "\nfork_server.enabled = false" : ""));  // a fork needs no file
  require_layer(rig, "namespaces");
  unlink((folder / "needed").c_str());
  const auto waiting = rig.client().submit("acquire");
  rig.client().call("ping");
  REQUIRE(eventually([&] { return rig.daemon().count("failures") > 0; }));
  CHECK_THAT(rig.client().call("stats")["pools"].items().at(0)["last_failure"].text(),
             Contains("cannot jail") && Contains("needed"));
  CHECK_FALSE(rig.client().done(waiting));
  write_text(folder / "needed", "");
  CHECK(rig.output_in(rig.client().wait(waiting)["sandbox"].text(), "echo jailed") == "jailed\n");
}

TEST_CASE("a check refuses settings that would open the jail or lose the audit log") {
  require_backend();
  const TempFolder folder;
  make_folders(folder / "state/inner", 0700);
  make_folders(folder / "state-of-another", 0700);
  const auto check_of = [&](const std::string& settings) {
    write_text(folder / "config", settings);
    io::run_tool({{program_path("sandpoold"), "--check", "--config", folder / "config", "--state-dir", folder / "state",
                   "--backend", backend_under_test()},
                  io::inherited_environment()});
  };
  for (const char* name : {"", "state", "state/inner", "state-of-another/.."})
    CHECK_THAT(refusal([&] { check_of(cat("jail.readable = ['", folder / name, "']")); }), Contains("move state_dir"));
  CHECK_NOTHROW(check_of(cat("jail.readable = ['", folder / "state-of-another", "']\naudit_log = 'audit'")));
  CHECK_THAT(refusal([&] { check_of("audit_log = 'missing/audit'"); }), Contains("another audit_log"));
}

TEST_CASE("a layer that the jail lacks is named and can be insisted on") {
  Rig rig("jail.enabled = false\ntemplates.default.warm = 0");
  const Value stats = rig.client().call("stats");
  CHECK(stats["missing_layers"].entries().size() == layer_names().size());
  CHECK(stats["pools"].items().at(0)["missing_layers"].items().size() == (has_own_kernel() ? 8 : 6));
  const std::string config = rig.daemon().folder() / "strict.toml";
  write_text(config, "jail.enabled = false\nrequire_layers = ['memory']");
  const std::string said =
      io::run_tool({{"/bin/sh", "-c", R"(PATH=$0:$PATH; export SANDPOOL_SOCKET="$1"; sandpool stats | grep jail
         sandpool stats --prometheus | grep layer; sandpool doctor --config "$2" | grep ^jail; sandpoold --config "$2"; echo $?)",
                     parent_path(program_path("sandpool")), rig.daemon().socket(), config},
                    io::inherited_environment()});
  CHECK_THAT(
      said,
      Contains("the jail lacks cpu, io, landlock, memory, namespaces, pids, seccomp, uid: jail.enabled is false") &&
          Contains("sandpool_jail_layer{layer=\"uid\"} 0") && Contains("require_layers lists memory") &&
          Contains(R"(sandpool_template_jail_layer{template="default",layer="uid"} 0)") && EndsWith("\n1\n"));
  CHECK(std::regex_search(said, std::regex("jail.memory +problem +jail.enabled is false\njail.pids +warning")));
}

}  // namespace
}  // namespace sandpool::testing
