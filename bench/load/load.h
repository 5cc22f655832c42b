// Putting load on a running sandpoold, for sandpool-load and for other benchmarks. See docs/load.md.
#pragma once

#include <array>
#include <atomic>
#include <span>
#include <vector>

#include "core/units.h"

namespace sandpool::load {

using Nanos = std::chrono::nanoseconds;

enum class Scenario : uint8_t { ping, acquire, run, sustained, agent, bulk, chaos };
enum class Mode : uint8_t { closed, poisson, burst, ramp };
/// Why no more requests were sent.
enum class Ending : uint8_t { duration, count, interrupted, daemon_lost };

inline constexpr std::array<std::string_view, 7> kScenarioNames{"ping",  "acquire", "run",  "sustained",
                                                                "agent", "bulk",    "chaos"};
inline constexpr std::array<std::string_view, 4> kModeNames{"closed", "poisson", "burst", "ramp"};
inline constexpr std::array<std::string_view, 4> kEndingNames{"duration", "count", "interrupted", "daemon_lost"};

inline std::string_view name_of(Scenario scenario) { return kScenarioNames.at(static_cast<size_t>(scenario)); }
inline std::string_view name_of(Mode mode) { return kModeNames.at(static_cast<size_t>(mode)); }
inline std::string_view name_of(Ending ending) { return kEndingNames.at(static_cast<size_t>(ending)); }

inline constexpr uint64_t kMostConnections = 4096;
/// Each may hold three machines, whose disks share a small state disk.
inline constexpr uint64_t kMostChaosConnections = 16;
/// Every request is kept in memory, so that percentiles are exact.
inline constexpr uint64_t kMostRequests = 5'000'000;
inline constexpr uint64_t kMostCrashes = 100'000;
inline constexpr uint64_t kHighestRate = 1'000'000;
inline constexpr uint64_t kLargestBulk = 4 * kGiB;
inline constexpr Millis kLongestRun = std::chrono::hours(1);
/// `sustained` runs for this long before it counts, to use up the warm reserve.
inline constexpr Millis kLeadIn = std::chrono::seconds(2);
/// For each of `wait`, `timeout` and `grace`.
inline constexpr Millis kLongestWait = std::chrono::minutes(10);

/// Each field is the option of the same name. Those that the mode or the scenario has no use for are ignored.
struct Plan {
  std::string socket;
  Scenario scenario = Scenario::run;
  Mode mode = Mode::closed;
  double rate = 0;     ///< Requests a second; for a ramp, at its start.
  double ramp_to = 0;  ///< The rate at the end of `duration`.
  uint64_t burst = 0;  ///< Requests that are due at the same instant.
  uint64_t connections = 4;
  Millis duration = std::chrono::seconds(10);
  std::optional<uint64_t> count;
  Millis grace = std::chrono::seconds(5);  ///< How long after `duration` an overdue request may still be sent.
  std::string template_name = "default";
  Millis wait = std::chrono::seconds(30);
  Millis timeout = std::chrono::seconds(30);
  uint64_t size = 16 * kMiB;
  uint64_t seed = 1;
  std::string backend = "auto";
  bool fork_server = true;
  uint64_t crashes = 0;  ///< For chaos, in place of its other faults and its duration.
};

/// One request that was sent.
struct Sample {
  Nanos intended{};  ///< From the start of the run.
  Nanos latency{};   ///< From `intended` to the answer.
  Nanos service{};   ///< From the actual send to the answer.
  bool ok = false;
  bool warm = false;
};

inline constexpr std::string_view kWrongAnswer = "wrong_answer";

struct ErrorCount {
  std::string code;
  uint64_t count = 0;
  std::string example;  ///< The first message, printable.
};

/// Processor time for each request that succeeded.
struct Cost {
  Nanos daemon{};
  Nanos machine{};
};

struct Outcome {
  Plan plan;
  std::string isolation;
  std::vector<Sample> samples;     ///< In order of intended time.
  std::vector<ErrorCount> errors;  ///< The commonest first.
  uint64_t unsent = 0;             ///< Scheduled, and never sent.
  Nanos elapsed{};
  Ending ending = Ending::duration;
  std::optional<Cost> cost;  ///< Of `sustained`.
};

/// All zero if there was nothing to rank.
struct Percentiles {
  uint64_t count = 0;
  Nanos p50{};
  Nanos p90{};
  Nanos p99{};
  Nanos p999{};
  Nanos max{};
};

struct Summary {
  uint64_t sent = 0;
  uint64_t ok = 0;
  uint64_t failed = 0;  ///< Wrong answers included.
  uint64_t wrong = 0;
  uint64_t unsent = 0;
  double throughput = 0;           ///< Successes a second.
  double bytes_per_second = 0;     ///< Of `bulk`, both ways together.
  std::optional<double> hit_rate;  ///< The share of those sent that got a warm sandbox; none for `ping`.
  Percentiles latency;             ///< Of successes.
  Percentiles service;             ///< Of successes.
  Percentiles failure_latency;

  bool clean() const { return failed == 0 && unsent == 0; }
};

/// Throws Failure, naming the option, if the plan is beyond a limit.
void validate(const Plan& plan);
/// The intended times of an open loop, in order. The same plan gives the same times. Empty for a closed loop.
std::vector<Nanos> make_schedule(const Plan& plan);

/// Blocks until the run is over, which setting `interrupted` hastens. Throws Failure only if it cannot start.
/// For `Scenario::chaos`, see `chaos::run`.
Outcome run_load(const Plan& plan, const std::atomic<bool>* interrupted = nullptr);

Summary summarise(const Outcome& outcome);
/// The smallest value that at least `per_mille` thousandths of `sorted` do not exceed; zero if it is empty.
Nanos nearest_rank(std::span<const Nanos> sorted, uint64_t per_mille);
Percentiles percentiles(std::vector<Nanos> values);

/// "110 µs", "22.4 ms", "1.50 s".
std::string format_latency(Nanos time);
/// "run, poisson at 5/s, 4 connections".
std::string describe(const Plan& plan);
/// Latency over time, and by percentile. Under 1 MiB, however many samples there are.
std::string plot_svg(const Outcome& outcome);

}  // namespace sandpool::load
