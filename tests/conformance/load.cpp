// sandpool-load against a real daemon. The fixture checks that it leaves no sandbox behind.
#include "io/host.h"
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

/// What a bash script prints on both streams. In it, `load` runs the program and then prints its exit code.
std::string bash(const std::string& socket, const std::string& script) {
  const TempFolder work;
  return io::run_tool({{"/bin/bash", "-c",
                        cat(R"(export SANDPOOL_SOCKET=$1; load() { "$0" "$@"; echo "exit $?"; }; )", script, "\ntrue"),
                        program_path("sandpool-load"), socket},
                       io::inherited_environment(),
                       work.path()},
                      {std::chrono::minutes(9)});
}

struct Loaded : Rig {
  std::string bash(const std::string& script) { return testing::bash(daemon().socket(), script); }
};

TEST_CASE_METHOD(Loaded, "sandpool-load runs every scenario") {
  for (const char* scenario : {"ping", "acquire", "run", "agent", "bulk --size 1300001B"}) {
    CHECK_THAT(bash(cat("load --count 2 --connections 2 --scenario ", scenario)),
               Contains("2 sent, 2 ok, 0 failed") && Contains("P99.9") && Contains("exit 0\n"));
  }
}

TEST_CASE_METHOD(Loaded, "sandpool-load gives the CPU time of each sandbox under sustained load") {
  CHECK_THAT(bash("load --scenario sustained --mode closed"), Contains("leave --mode out") && Contains("exit 125"));
  const std::string report = bash("load --scenario sustained --count 20 --connections 2 --duration 8m --json");
  CHECK_THAT(report, Contains(R"("sent":20,"ok":20,"failed":0)") && Contains("exit 0\n"));
  CHECK_THAT(report, Catch::Matches(R"([^]*"cpu_us_each":\{"daemon":[1-9][0-9.]*,"machine":[1-9][^]*)"));
}

TEST_CASE_METHOD(Loaded, "sandpool-load runs every mode and writes JSON and a plot") {
  for (const char* mode :
       {"closed", "poisson --rate 500", "burst --rate 500 --burst 8", "ramp --rate 400 --ramp-to 900"}) {
    CHECK_THAT(bash(cat("load --scenario ping --count 20 --json --svg plot.svg --mode ", mode, "; tail -1 plot.svg")),
               Contains(R"("sent":20,"ok":20,"failed":0,"wrong":0,"unsent":0)") && Contains(R"("p99_9":)") &&
                   Contains("exit 0\n</svg>\n"));
  }
  CHECK_THAT(bash("load --scenario ping --duration 50ms"), Contains("ending: duration") && Contains("exit 0\n"));
  CHECK_THAT(bash("load --scenario ping --mode burst --rate 1 --burst 1000000 --duration 1ms --grace 0 --json"),
             Contains(R"("unsent":)") && !Contains(R"("unsent":0,)") && Contains("exit 1\n"));
  CHECK_THAT(bash("load --template defualt"), Contains("did you mean 'default'?") && Contains("exit 125\n"));
}

TEST_CASE("sandpool-load counts refusals and reports when it is interrupted") {
  Rig rig("templates.default.warm = 1\ntemplates.default.max = 1");
  const std::string socket = rig.daemon().socket();
  rig.box();
  CHECK_THAT(bash(socket, "load --scenario acquire --wait 0 --count 3 --json"),
             Contains(R"("ok":0,"failed":3,"wrong":0)") && Contains(R"("latency_us":null)") &&
                 Contains(R"({"count":3,"example":)") && Contains("exit 1\n"));

  // A third thread means that the run has begun, even under a sanitizer that has one of its own.
  CHECK_THAT(bash(socket, R"(
    "$0" --scenario ping --mode poisson --rate 100 --duration 2m &
    while [[ -e /proc/$! && ! $(ls /proc/$!/task | sed -n 3p) ]]; do sleep 0.02; done
    kill -INT $!; wait $!; echo "exit $?")"),
             Contains("ending: interrupted") && Contains("exit 130\n"));
}

/// In the script, `$chaos` holds the options for a run whose temporary folder is in the current one.
std::string with_chaos(const std::string& script) {
  require_backend();
  if (const std::string problem = io::namespace_problem(); !problem.empty()) skip(problem);
  std::string output =
      bash("nowhere", cat("export TMPDIR=$PWD; chaos='--scenario chaos --timeout 2m --backend ", backend_under_test(),
                          forks_under_test() ? "" : " --no-fork-server", "'; ", script));
  if (output.find("needs a disk of its own") != std::string::npos) skip(output);
  return output;
}

// A run fails unless every kind of fault took effect. Its examples are cut, as only the end of the output is kept.
TEST_CASE("the daemon comes through chaos and leaks nothing") {
  const std::string report =
      with_chaos(R"(load $chaos --duration 15s --json | sed 's/,"example":"[^"]*"}/}/g'; ls -A; echo end)");
  CHECK_THAT(report.substr(std::min(report.find(R"("problems":)"), report.size())),
             Contains(R"("problems":[],"verdict":"passed"})") && Contains("exit 0\nend\n"));
  CHECK_THAT(report, Contains(R"("disk_full":1})"));
}

TEST_CASE("no sandbox and no write is lost in a run of crashes") {
  const std::string report =
      with_chaos(R"(load $chaos --crashes 20 --json | sed 's/,"example":null//g'; ls -A; echo end)");
  CHECK_THAT(report, Contains(R"("problems":[],"verdict":"passed"})") && Contains("exit 0\nend\n"));
  CHECK_THAT(report, Contains(R"("crashes":20,)"));
}

TEST_CASE("a chaos run that is interrupted cleans up") {
  CHECK_THAT(with_chaos(R"(
    "$0" $chaos --duration 5m &
    while [[ -e /proc/$! ]] && ! grep -qs 'lease ended' sandpool-chaos-*/log; do sleep 0.02; done
    kill -INT $!; wait $!; echo "exit $?"; ls -A; echo end)"),
             Contains("verdict: interrupted\nexit 130\nend\n"));
}

TEST_CASE("ops on a machine that has been stopped end with its loss") {
  Rig rig("templates.default.warm = 1\nlimits.agent_timeout = '10m'\nlimits.start_timeout = '10s'");
  const std::string op = GENERATE("checkpoint", "pause");
  const auto machine = static_cast<pid_t>(rig.listing(rig.box())["host_pid"].number());
  REQUIRE(kill(machine, SIGSTOP) == 0);
  CHECK(error_of([&] { rig.call(op); }).code == Code::sandbox_lost);
}

TEST_CASE("sandpool-load explains itself and bad options") {
  const auto says = [](const std::string& options) { return bash("nowhere", "load " + options); };
  CHECK_THAT(says("--help"), Contains("Examples:") && Contains("exit 0\n"));
  for (const auto& [options, reason] : std::initializer_list<std::pair<const char*, const char*>>{
           {"", "start sandpoold"},
           {"--scenario agnet", "did you mean 'agent'?"},
           {"--rate 5", "--rate applies only to --mode poisson"},
           {"--mode burst --rate 5", "needs --burst"},
           {"--connections 5000", "give 1 to 4096"},
           {"--count -1", "not a whole number"},
           {"--duration soon", "not a duration"},
           {"--svg missing/plot.svg", "cannot write --svg"},
           {"--scenario chaos --socket nowhere", "a daemon of its own"},
           {"--scenario chaos --backend qmeu", "did you mean 'qemu'?"},
           {"--scenario chaos --connections 17", "give 1 to 16"},
           {"--backend qemu", "applies only to --scenario chaos"},
           {"--json --bogus", R"({"error":{"code":"bad_request")"}}) {
    CHECK_THAT(says(options), Contains(reason) && Contains("exit 125\n"));
  }
  CHECK_THAT(says("--svg plot.svg; ls"), !Contains("plot.svg"));
}

}  // namespace
}  // namespace sandpool::testing
