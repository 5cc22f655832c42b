// A size for each sandbox: smaller than its template on a warm hit, larger on other hardware, and through its saves.
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

constexpr const char* kSizedTemplate = "[templates.default]\nwarm = 1\nvcpus = 2\nmemory = '1GiB'\ndisk = '1GiB'\n";

std::string hold_memory(uint64_t mib) { return cat("dd if=/dev/zero of=/dev/null count=1 bs=", mib, "M"); }

struct Sized : Terminal {
  explicit Sized(const std::string& config = "")
      : Terminal(config + "\nlimits.sleep_after = '1s'\n" + kSizedTemplate) {}

  Value acquire(Map terms) { return client().call("acquire", std::move(terms)); }
  Value in(const std::string& sandbox, const std::string& script) {
    return client().call("exec", shell(script, {{"sandbox", sandbox}}));
  }
  std::string size_of(const std::string& sandbox) {
    const Value listed = listing(sandbox);
    return cat(listed["vcpus"].number(), " ", listed["memory"].number() / kMiB, " ", listed["disk"].number() / kMiB);
  }
  void check_small(const std::string& sandbox) {
    CHECK(size_of(sandbox) == "1 160 1024");
    CHECK(output_in(sandbox, "nproc") == "1\n");
    // It holds on to the memory, because gVisor's limit is polled.
    const Map terms{{"sandbox", sandbox}, {"timeout_ms", 60'000}};
    CHECK(client().call("exec", shell("dd if=/dev/zero of=/dev/null bs=200M", terms))["oom_killed"].flag());
  }
};

TEST_CASE_METHOD(Sized, "a smaller size is a warm hit that holds through a checkpoint and a fork and a crash") {
  REQUIRE(daemon().settle());
  const uint64_t free_memory = client().call("stats")["memory_free_bytes"].number();
  const Value small = acquire({{"vcpus", 1}, {"memory", 160 * kMiB}, {"detached", true}});
  const std::string sandbox = small["sandbox"].text();
  CHECK(small["warm"].flag());
  CHECK(free_memory - client().call("stats")["memory_free_bytes"].number() < 512 * kMiB);
  CHECK(in(sandbox, hold_memory(120))["exit_code"].number() == 0);
  check_small(sandbox);
  CHECK_THAT(bash("sandpool ls"), Contains("1 vCPU, 160 MiB, 1 GiB disk"));

  const std::string checkpoint = client().call("checkpoint", {{"sandbox", sandbox}})["checkpoint"].text();
  check_small(client().fork(sandbox).at(0));
  check_small(acquire({{"checkpoint", checkpoint}})["sandbox"].text());
  if (has_own_kernel()) check_small(acquire({{"checkpoint", checkpoint}, {"from_disk", true}})["sandbox"].text());
  const std::string grown = acquire({{"checkpoint", checkpoint}, {"memory", 512 * kMiB}})["sandbox"].text();
  CHECK(in(grown, hold_memory(300))["exit_code"].number() == 0);
  CHECK_THAT(refusal([&] { acquire({{"checkpoint", checkpoint}, {"memory", 2 * kGiB}}); }), Contains("cannot change"));
  restart(SIGKILL);
  check_small(sandbox);
  bash("sandpool release --all");
}

TEST_CASE_METHOD(Sized, "a smaller disk fills and root in the guest cannot take more of the host than its size") {
  const std::string sandbox = acquire({{"disk", 64 * kMiB}, {"memory", 128 * kMiB}})["sandbox"].text();
  CHECK(size_of(sandbox) == "2 128 64");
  CHECK(in(sandbox, "head -c 48M /dev/zero >/a")["exit_code"].number() == 0);
  CHECK_THAT(in(sandbox, "head -c 32M /dev/zero >/b")["stderr"].text(), Contains("No space left"));
  if (!has_own_kernel()) return;

  const auto greed = [&](const std::string& box, const std::string& script) {
    return refusal([&] { in(box, script + "; sleep 60"); });
  };
  CHECK_THAT(greed(sandbox, "rm /run/sandpool/scratch/withheld /a /b; tr '\\0' x </dev/zero | head -c 300M >/c; sync"),
             Contains("of the host's disk, and its size is 64 MiB"));
  CHECK_THAT(greed(acquire({{"memory", 128 * kMiB}})["sandbox"].text(),
                   "echo $$ >/sys/fs/cgroup/cgroup.procs; " + hold_memory(700)),
             Contains("of the host's memory, and its size is 128 MiB"));
}

TEST_CASE("a larger size boots once within the operator's bounds and the owner's quota") {
  Sized rig("builds = {memory = '2GiB', vcpus = 3}\nquota.memory = '3GiB'");
  const Map large{{"memory", 1536 * kMiB}, {"vcpus", 3}, {"disk", 2 * kGiB}};
  const std::string sandbox = rig.acquire(large)["sandbox"].text();
  CHECK(rig.size_of(sandbox) == "3 1536 2048");
  CHECK(rig.output_in(sandbox, "[ $(df -m --output=size / | tail -1) -gt 1800 ] && echo more") == "more\n");
  if (has_own_kernel())
    CHECK(rig.output_in(sandbox, "nproc; awk '/MemTotal/ {print ($2 > 1400000)}' /proc/meminfo") == "3\n1\n");
  const std::string copy = rig.client().fork(sandbox).at(0);
  CHECK(rig.size_of(copy) == "3 1536 2048");
  CHECK_THAT(refusal([&] { rig.acquire({}); }), Contains("your quota of memory is 3 GiB"));
  rig.client().release(copy);

  // A second boot would have a stack of its own, or at least a log of its own.
  const char* boot = has_own_kernel() ? "dmesg | head -60 | md5sum" : "cat /proc/1/stat | cut -d' ' -f22";
  const std::string second = rig.acquire(large)["sandbox"].text();
  CHECK(rig.output_in(second, boot) == rig.output_in(sandbox, boot));
  rig.client().release(second);
  CHECK_THAT(refusal([&] { rig.acquire({{"vcpus", 4}}); }), Contains("allows 3") && Contains("builds.vcpus"));
  CHECK_THAT(refusal([&] { rig.acquire({{"memory", 512}}); }), Contains("512 bytes, and must be at least 128 MiB"));

  write_text(rig.work / "app.toml", "memory = '128M'\nwarm = 0\nspare = 0\nstart = 'echo up >/dev/shm/up; sleep 999'");
  CHECK(rig.bash("sandpool template build -q app.toml; sandpool run -t app -m 384M -- sh -c 'cat /dev/shm/up; " +
                 hold_memory(200) + " status=none'") == "app\nup\n");
}

TEST_CASE_METHOD(Sized, "an owner can have only so many sizes waiting to boot") {
  std::vector<Client::RequestId> asked;
  for (uint64_t more = 1; more <= 40; ++more)
    asked.push_back(client().submit("acquire", {{"disk", kGiB + more * kMiB}}));
  CHECK_THAT(refusal([&] { client().wait(asked.back()); }), Contains("overloaded") && Contains("ask for fewer"));
  restart(SIGTERM);
}

}  // namespace
}  // namespace sandpool::testing
