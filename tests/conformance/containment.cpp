// A guest does its worst, its caller is told precisely what happened, and a neighbour answers all the while.
#include <atomic>
#include <thread>

#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

/// Runs commands in a sandbox of its own, from its own thread and connection, until it is destroyed.
class Neighbour {
 public:
  explicit Neighbour(Daemon& daemon) : client_(daemon.connect()), box_(client_.acquire().sandbox) {}
  ~Neighbour() { stop(); }

  /// After its next answer.
  std::string stop() {
    stopping_ = true;
    if (thread_.joinable()) thread_.join();
    return fault_;
  }

 private:
  void ask() {
    for (bool last = false; !last && fault_.empty(); std::this_thread::sleep_for(Millis(50))) {
      last = stopping_;
      try {
        const std::string word = new_sandbox_id();
        const Value result = client_.call("exec", shell("echo " + word, {{"sandbox", box_}}));
        if (result["stdout"].text() != word + "\n") fault_ = "a wrong answer";
      } catch (const Failure& failure) {
        fault_ = failure.what();
      }
    }
  }

  Client client_;
  std::string box_;
  std::string fault_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_{[this] { ask(); }};
};

TEST_CASE("a guest that exhausts what it has troubles no neighbour") {
  Rig rig("templates.default = {warm = 0, disk = '64M'}");
  Neighbour neighbour(rig.daemon());
  CHECK(rig.sh("bomb() { while :; do bomb & done; }; (bomb) 2>/dev/null; exec sleep 500", {{"timeout_ms", 2000}})
            .timed_out);
  CHECK(rig.sh("exec python3 -c 'a = []\nwhile True: a.append(bytearray(1 << 20))'").oom_killed);
  ExecResult endless;
  REQUIRE(eventually([&] {  // a slow guest whose cache was just emptied may not start it in time
    endless = rig.sh("yes", {{"timeout_ms", 1500}, {"max_output", 1000}});
    return !endless.out.data.empty();
  }));
  CHECK(endless.timed_out);
  CHECK(endless.truncated);
  CHECK(endless.out.data.size() == 1000);
  CHECK_THAT(rig.sh("cat /dev/zero > /fill").err.data, Contains("No space left"));
  CHECK(error_of([&] { rig.client().write_file(rig.box(), "/more", std::string(4 * kMiB, 'x')); }).code ==
        Code::no_space);
  CHECK(rig.output("rm /fill; echo alive") == "alive\n");
  CHECK(neighbour.stop().empty());
  rig.check_memory_below(128 * kMiB);
}

TEST_CASE("a guest that ends its kernel or its agent ends only its own sandbox") {
  constexpr const char* kWreckAgent = R"(python3 -c '
start, end = (int(x, 16) for x in next(l for l in open("/proc/1/maps") if "r-x" in l).split()[0].split("-"))
with open("/proc/1/mem", "r+b", 0) as code: code.seek(start); code.write(b"\xf4" * (end - start))'; sleep 60)";
  using Cases = std::vector<std::pair<std::string, std::string>>;
  const Cases cases =
      has_own_kernel()
          ? Cases{{R"(printf '<0>\033[2Jforged\n' >/dev/console; echo c >/proc/sysrq-trigger)", "Kernel panic"},
                  {kWreckAgent, "Attempted to kill init"}}
          : Cases{{"kill -KILL 1; sleep 60", "runsc exited"}};
  Rig rig("templates.default.warm = 0");
  Neighbour neighbour(rig.daemon());
  for (const auto& [script, cause] : cases) {
    const Error error = error_of([&, &script = script] { rig.client().call("run", shell(script)); });
    CHECK(error.code == Code::sandbox_lost);
    CHECK(error.may_have_started == true);
    CHECK_THAT(error.message, Contains(cause) && !Contains("\x1b"));
  }
  CHECK(neighbour.stop().empty());
  if (has_own_kernel()) CHECK(eventually([&] { return rig.daemon().log().find("x1b[2Jforged") != std::string::npos; }));
  CHECK_THAT(rig.daemon().log(), !Contains("\x1b"));
}

}  // namespace
}  // namespace sandpool::testing
