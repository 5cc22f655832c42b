// Templates: their settings, their cache, and builds that fail or are interrupted.
#include <filesystem>

#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

/// A cache with no snapshots, which borrows the user's images because those take long to build.
struct FreshCache {
  FreshCache() {
    require_backend();
    make_folders(default_cache_dir() + "/images", 0700);
    std::filesystem::create_directory_symlink(default_cache_dir() + "/images", folder / "images");
  }
  std::vector<std::string> option() const { return {"--cache-dir", folder.path()}; }
  std::vector<std::string> snapshots() const {
    auto names = names_in(folder / "snapshots");
    std::erase(names, "locks");
    return names;
  }

  TempFolder folder;
};

TEST_CASE("several templates are served with their own settings") {
  Rig rig(R"(
    [templates.default]
    warm = 1
    [templates.app]
    warm = 1
    vcpus = 2
    memory = "320M"
    user = "user"
    cwd = "/srv/app"
    env = {GREETING = "hello"}
    warmup = ["echo $GREETING > from-warmup"]
    prime = ["hostname > from-priming"]
  )");
  const Value box = rig.client().call("acquire", {{"template", "app"}})["sandbox"];
  // A fork server primes its guest before that is any sandbox.
  const bool forked = rig.client().call("stats")["pools"].items().at(0)["fork_server"]["in_use"].flag();
  const std::string primed_in = forked ? "sandpool" : box.text();
  CHECK(rig.client()
            .call("exec", shell("echo $GREETING $PWD $USER; nproc; cat from-*", {{"sandbox", box}}))["stdout"]
            .text() == cat("hello /srv/app user\n2\n", primed_in, "\nhello\n"));
  CHECK(rig.output("echo $GREETING $USER; ls /srv") == "root\n");
}

TEST_CASE_METHOD(FreshCache, "a snapshot is reused until its template changes") {
  Rig rig("templates.default = {warm = 1, warmup = ['echo one > /version']}", option());
  rig.daemon().stop(SIGTERM);
  write_text(rig.daemon().folder() / "log", "");
  rig.daemon().start();
  CHECK(rig.daemon().connect().call("run", shell("cat /version"))["stdout"].text() == "one\n");
  CHECK_THAT(rig.daemon().log(), !Contains("booting"));

  rig.daemon().stop(SIGTERM);
  rig.daemon().configure("templates.default = {warm = 1, warmup = ['echo two > /version']}");
  rig.daemon().start();
  CHECK(rig.daemon().connect().call("run", shell("cat /version"))["stdout"].text() == "two\n");
  CHECK(snapshots().size() == 2);
}

TEST_CASE_METHOD(FreshCache, "a changed agent makes a new snapshot") {
  const TempFolder copy;
  const std::string agent = copy / "libexec/sandpool/sandpool-agent";
  make_folders(parent_path(agent), 0700);
  make_folders(copy / "bin", 0700);
  std::filesystem::copy(parent_path(libexec_path("sandpool-agent")), parent_path(agent));
  std::filesystem::copy(program_path("sandpoold"), copy / "bin");
  write_text(copy / "config.toml", "templates.default.warmup = []");
  for (const size_t expected : {1, 2}) {
    io::run_tool({{copy / "bin/sandpoold", "--prepare", "--config", copy / "config.toml", "--backend",
                   backend_under_test(), "--cache-dir", folder.path()},
                  io::inherited_environment()},
                 {std::chrono::minutes(5)});
    CHECK(snapshots().size() == expected);
    write_text(agent, read_text(agent) + "a trailing byte changes nothing but the hash");
  }
}

TEST_CASE_METHOD(FreshCache, "an interrupted build leaves nothing that looks finished") {
  Daemon daemon("templates.default = {warm = 0, warmup = ['sleep 500']}", option());
  const auto await_boot = [&] {
    REQUIRE(eventually([&] {
      const Value step = daemon.connect().call("stats")["pools"].items().at(0)["step"];
      return (step == Value("booting") || step == Value("warming up")) && !snapshots().empty();
    }));
  };
  await_boot();
  CHECK(daemon.stop(SIGTERM) == 0);
  CHECK(snapshots().empty());

  daemon.start();
  await_boot();
  daemon.stop(SIGKILL);
  CHECK_THAT(snapshots().at(0), Contains(".partial"));

  daemon.configure("templates.default = {warm = 0, warmup = []}");
  daemon.start();
  CHECK(daemon.connect().call("run", shell("echo built"))["stdout"].text() == "built\n");
  REQUIRE(snapshots().size() == 1);
  CHECK_THAT(snapshots()[0], !Contains(".partial"));
  CHECK(daemon.stop(SIGTERM) == 0);
}

TEST_CASE_METHOD(FreshCache, "a failed build tells its callers why") {
  Daemon daemon("templates.default.warmup = ['echo no such luck >&2; exit 3']", option());
  CHECK_THAT(refusal([&] { daemon.connect().acquire(); }),
             Contains("template_failed") && Contains("exited with code 3: no such luck"));
  CHECK(daemon.stop(SIGTERM) == 0);
  CHECK(snapshots().empty());
}

TEST_CASE("a failing priming command is retried and reported") {
  require_backend();
  Daemon daemon("templates.default = {warm = 1, prime = ['echo unfit; false']}");
  CHECK(eventually([&] { return daemon.count("failures") >= 2; }));
  CHECK_THAT(refusal([&] {
               daemon.connect().call("acquire", {{"wait_ms", 0}});
             }),
             Contains("timeout") && Contains("unfit"));
  CHECK(daemon.stop(SIGTERM) == 0);
  CHECK(daemon.machine_folders().empty());
}

}  // namespace
}  // namespace sandpool::testing
