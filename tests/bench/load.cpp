// The load generator's schedules, percentiles and plot, and the verdict on a chaos run.
#include "bench/load/load.h"

#include <cmath>

#include "bench/load/chaos/chaos.h"
#include "tests/support/checks.h"

namespace sandpool::testing {
namespace {

using namespace std::chrono_literals;
using load::make_schedule;
using load::Mode;
using load::Nanos;
using load::Plan;

double due_before(const std::vector<Nanos>& times, Nanos limit) {
  return static_cast<double>(std::ranges::lower_bound(times, limit) - times.begin());
}

TEST_CASE("a Poisson schedule has its rate and exponential gaps and follows its seed") {
  Plan plan{.mode = Mode::poisson, .rate = 1000, .duration = 20s};
  const auto times = make_schedule(plan);
  REQUIRE(std::ranges::is_sorted(times));
  CHECK(times.back() < plan.duration);
  CHECK(due_before(times, 20s) == Approx(20'000).epsilon(0.03));
  double long_gaps = 0;
  for (size_t i = 1; i < times.size(); ++i) long_gaps += times[i] - times[i - 1] > 1ms ? 1 : 0;
  CHECK(long_gaps / due_before(times, 20s) == Approx(std::exp(-1)).epsilon(0.03));

  CHECK((make_schedule(plan) == times));
  plan.count = 5;
  CHECK(make_schedule(plan) == std::vector(times.begin(), times.begin() + 5));
  plan.seed = 2;
  CHECK(make_schedule(plan).at(0) != times[0]);
}

TEST_CASE("bursts are due together and keep the average rate") {
  CHECK(make_schedule({.mode = Mode::burst, .rate = 6, .burst = 3, .duration = 1s}) ==
        std::vector<Nanos>{0s, 0s, 0s, 500ms, 500ms, 500ms});
}

TEST_CASE("a ramp's rate changes linearly in either direction") {
  const auto up = make_schedule({.mode = Mode::ramp, .rate = 1000, .ramp_to = 3000, .duration = 10s});
  CHECK(due_before(up, 5s) == Approx(7500).epsilon(0.04));
  CHECK(due_before(up, 10s) == Approx(20'000).epsilon(0.03));
  const auto down = make_schedule({.mode = Mode::ramp, .rate = 4000, .ramp_to = 1e-9, .duration = 10s});
  REQUIRE(std::ranges::is_sorted(down));
  CHECK(down.back() < 10s);
  CHECK(due_before(down, 5s) == Approx(15'000).epsilon(0.03));
}

TEST_CASE("a load plan beyond a limit is refused by its option's name") {
  const auto why = [](const Plan& plan) { return refusal([&] { load::validate(plan); }); };
  CHECK_THAT(why({.connections = 4097}), Contains("--connections") && Contains("4096"));
  CHECK_THAT(why({.count = 0}), Contains("--count"));
  CHECK_THAT(why({.duration = 2h}), Contains("--duration"));
  CHECK_THAT(why({.mode = Mode::poisson, .rate = NAN}), Contains("--rate"));
  CHECK_THAT(why({.mode = Mode::burst, .rate = 1}), Contains("--burst"));
  CHECK_THAT(why({.mode = Mode::poisson, .rate = 1e6}), Contains("give --count"));
}

TEST_CASE("percentiles are by nearest rank") {
  std::vector<Nanos> values;
  for (int i = 1000; i > 0; --i) values.emplace_back(i);
  const auto all = load::percentiles(values);
  CHECK(std::vector{all.p50, all.p90, all.p99, all.p999, all.max} == std::vector{500ns, 900ns, 990ns, 999ns, 1000ns});
  const auto few = load::percentiles({30ns, 10ns, 20ns});
  CHECK(std::vector{few.p50, few.p90, few.max} == std::vector{20ns, 30ns, 30ns});
  CHECK(load::percentiles({}).count == 0);
  CHECK(load::format_latency(110us) == "110 µs");
  CHECK(load::format_latency(999'600ns) == "1.00 ms");
}

TEST_CASE("a load summary keeps failures out of the latency") {
  const auto summary = load::summarise({.samples = {{0s, 5ms, 2ms, true, true},
                                                    {0s, 9ms, 3ms, true, false},
                                                    {1s, 1ms, 1ms, false, false},
                                                    {1s, 30s, 30s, false, false}},
                                        .errors = {{"timeout", 1}, {"wrong_answer", 1}},
                                        .elapsed = 4s});
  CHECK(summary.latency.p50 == 5ms);
  CHECK(summary.latency.max == 9ms);
  CHECK(summary.service.max == 3ms);
  CHECK(summary.failure_latency.max == 30s);
  CHECK(summary.throughput == 0.5);
  CHECK(summary.hit_rate == 0.25);
  CHECK(summary.failed == 2);
  CHECK(summary.wrong == 1);
  CHECK_FALSE(load::summarise({.unsent = 1}).clean());
}

TEST_CASE("a load plot is bounded and escapes its text") {
  load::Outcome outcome{.plan = {.template_name = "<a&b>"}, .elapsed = 10s};
  CHECK_THAT(load::plot_svg(outcome), Contains("&#60;a&#38;b&#62;") && !Contains("<a&"));
  Dice dice(1);
  for (int i = 0; i < 100'000; ++i) {
    const Nanos latency(std::llround(std::pow(10, static_cast<double>(dice.below(12'000)) / 1000)));
    outcome.samples.push_back({Nanos(dice.below(10'000'000'000)), latency, latency, i % 2 == 0});
  }
  CHECK(load::plot_svg(outcome).size() < kMiB);
}

TEST_CASE("the faults of a chaos run follow its seed and hold every kind") {
  using load::chaos::plan_faults;
  using load::chaos::PlannedFault;
  for (const Millis duration : {1ms, 15'000ms, 600'000ms}) {
    Plan plan{.scenario = load::Scenario::chaos, .duration = duration, .seed = 7};
    const std::vector<PlannedFault> planned = plan_faults(plan);
    CHECK(planned == plan_faults(plan));
    CHECK(std::ranges::is_sorted(planned, {}, &PlannedFault::at));
    CHECK(planned.back().at < duration);
    for (size_t kind = 0; kind < load::chaos::kFaultNames.size(); ++kind) {
      CHECK(std::ranges::count(planned, static_cast<load::chaos::FaultKind>(kind), &PlannedFault::kind) >=
            std::max<int64_t>(duration / 12s, 1));
    }
    ++plan.seed;
    CHECK(planned != plan_faults(plan));
  }
}

TEST_CASE("the verdict on a chaos run catches each kind of problem") {
  using namespace load::chaos;
  Findings run{.plan = {.duration = 10min},
               .requests = {{"ok", 9000}, {"sandbox_lost", 80}, {"no_space", 5}},
               .before = Levels{40, 3, 22, 6, 21, 400 * kMiB, 10 * kMiB}};
  run.after = run.before;
  run.faults.fill(50);
  run.jobs.fill({.ok = 100, .failed = 10});
  REQUIRE(verdict_on(run) == Verdict::passed);
  const auto fails_with = [&](const std::string& words, Verdict verdict = Verdict::failed) {
    CHECK_THAT(join(problems_in(run), "\n"), Contains(words));
    CHECK(verdict_on(run) == verdict);
  };

  SECTION("a leak") {
    for (const Gauge& gauge : kGauges) {
      uint64_t& level = run.after.emplace(run.before.value()).*gauge.level;
      level += gauge.allowance;
      CHECK(verdict_on(run) == Verdict::passed);
      ++level;
      fails_with(cat(gauge.name, " rose from"));
    }
  }
  SECTION("a wrong answer, even if the run was interrupted") {
    run.requests.push_back({"wrong_answer", 1, "the file came back changed"});
    fails_with("came back changed", Verdict::wrong_answer);
    run.interrupted = true;
    fails_with("came back changed", Verdict::wrong_answer);
  }
  SECTION("a hang, or a fault in the daemon") {
    const std::string code = GENERATE("no_answer", "internal", "hung_up");
    run.requests.push_back({code, 1});
    fails_with(code);
  }
  SECTION("a crash") {
    run.incidents = {"the daemon was killed by SIGABRT"};
    fails_with("SIGABRT");
  }
  SECTION("too little work") {
    run.jobs.fill({.ok = 1, .failed = 100});
    fails_with("too little work");
  }
  SECTION("a kind of job that never succeeded") {
    run.jobs.back().ok = 0;
    fails_with("no job of the kind");
  }
  SECTION("a fault that never happened") {
    run.faults.front() = 0;
    fails_with("never took effect");
  }
  SECTION("levels that were not measured") {
    run.after.reset();
    fails_with("not measured");
  }
}

}  // namespace
}  // namespace sandpool::testing
