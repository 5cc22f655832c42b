// Which fault comes when.
#include <algorithm>
#include <random>

#include "bench/load/chaos/chaos.h"

namespace sandpool::load::chaos {
namespace {

constexpr Millis kRound = std::chrono::seconds(12);
constexpr size_t kMoreKills = 3;
constexpr Millis kShortestStrike{200};
constexpr Millis kLongestStrike{2000};
/// Beyond the daemon's patience, so that some machines come back just as they are given up.
constexpr Millis kLongestStall{6000};

}  // namespace

// No standard distribution or shuffle is used, because their values differ between standard libraries.
std::vector<PlannedFault> plan_faults(const Plan& plan) {
  validate(plan);
  std::mt19937_64 engine(plan.seed);
  const auto between = [&](Millis from, Millis to) { return from + Millis(engine() % (to - from).count()); };
  std::vector<FaultKind> kinds(kMoreKills, FaultKind::kill);
  for (size_t i = 0; i < kFaultNames.size(); ++i) kinds.push_back(static_cast<FaultKind>(i));

  std::vector<PlannedFault> planned;
  const int64_t rounds = std::max<int64_t>(plan.duration / kRound, 1);
  for (int64_t round = 0; round < rounds; ++round) {
    for (const FaultKind kind : kinds) {
      planned.push_back(
          {between(plan.duration * round / rounds, plan.duration * (round + 1) / rounds), kind,
           between(kShortestStrike, kind == FaultKind::stop_and_continue ? kLongestStall : kLongestStrike), engine()});
    }
  }
  std::ranges::stable_sort(planned, {}, &PlannedFault::at);
  return planned;
}

// A quarter die as they take the sandboxes over. Three in ten live to finish checkpoints and to start a fork server.
std::vector<Millis> plan_lifetimes(const Plan& plan) {
  std::mt19937_64 engine(plan.seed);
  std::vector<Millis> lifetimes(plan.crashes);
  for (Millis& lifetime : lifetimes) {
    const uint64_t kind = engine() % 20;
    const auto [from, to] = kind < 5 ? std::pair(0, 100) : kind < 14 ? std::pair(100, 800) : std::pair(800, 3000);
    lifetime = Millis(from + engine() % (to - from));
  }
  return lifetimes;
}

}  // namespace sandpool::load::chaos
