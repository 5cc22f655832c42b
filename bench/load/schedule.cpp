// A plan's limits, and the times at which an open loop means to send.
#include <cmath>
#include <random>

#include "bench/load/load.h"
#include "core/error.h"
#include "core/text.h"

namespace sandpool::load {
namespace {

using Seconds = std::chrono::duration<double>;

void require(bool condition, const std::string& message) {
  if (!condition) throw Failure(Code::bad_request, message);
}

void check_count(std::string_view option, uint64_t value, uint64_t most) {
  require(value >= 1 && value <= most, cat(option, " ", value, " is out of range; give 1 to ", most));
}

void check_time(std::string_view option, Millis value, Millis least, Millis most) {
  require(value >= least && value <= most,
          cat(option, " is out of range; give ", format_duration(least), " to ", format_duration(most)));
}

void check_rate(std::string_view option, double value) {
  require(value > 0 && value <= kHighestRate,
          cat(option, " is out of range; give more than 0 and at most ", kHighestRate, " requests a second"));
}

/// When the expected number of requests reaches `expected`, at a rate that changes by `slope` each second.
double time_of(double expected, double rate, double slope) {
  const double discriminant = rate * rate + 2 * slope * expected;
  // A falling rate may never get there. This form of the root also holds for a slope of 0.
  return discriminant < 0 ? INFINITY : 2 * expected / (rate + std::sqrt(discriminant));
}

}  // namespace

void validate(const Plan& plan) {
  check_count("--connections", plan.connections,
              plan.scenario == Scenario::chaos ? kMostChaosConnections : kMostConnections);
  if (plan.crashes > 0) check_count("--crashes", plan.crashes, kMostCrashes);
  if (plan.count) check_count("--count", *plan.count, kMostRequests);
  check_time("--duration", plan.duration, Millis(1), kLongestRun);
  check_time("--grace", plan.grace, Millis(0), kLongestWait);
  check_time("--wait", plan.wait, Millis(0), kLongestWait);
  check_time("--timeout", plan.timeout, Millis(1), kLongestWait);
  if (plan.scenario == Scenario::bulk) {
    require(plan.size >= 1 && plan.size <= kLargestBulk,
            cat("--size is out of range; give 1 B to ", format_size(kLargestBulk)));
  }
  if (plan.mode == Mode::closed) return;
  check_rate("--rate", plan.rate);
  if (plan.mode == Mode::ramp) check_rate("--ramp-to", plan.ramp_to);
  if (plan.mode == Mode::burst) check_count("--burst", plan.burst, kMostRequests);
  const double mean_rate = plan.mode == Mode::ramp ? (plan.rate + plan.ramp_to) / 2 : plan.rate;
  require(plan.count || mean_rate * Seconds(plan.duration).count() <= kMostRequests,
          cat("that rate and duration make more than ", kMostRequests, " requests; lower one, or give --count"));
}

std::vector<Nanos> make_schedule(const Plan& plan) {
  validate(plan);
  std::vector<Nanos> times;
  if (plan.mode == Mode::closed) return times;
  const double duration = Seconds(plan.duration).count();
  const double slope = plan.mode == Mode::ramp ? (plan.ramp_to - plan.rate) / duration : 0;
  std::mt19937_64 engine(plan.seed);
  double expected = 0;
  while (times.size() < plan.count.value_or(kMostRequests)) {
    if (plan.mode == Mode::burst) {
      expected = static_cast<double>(times.size() - times.size() % plan.burst);
    } else {
      // Not std::exponential_distribution, whose values differ between standard libraries.
      expected -= std::log1p(-std::ldexp(static_cast<double>(engine() >> 11), -53));
    }
    const double time = time_of(expected, plan.rate, slope);
    if (time >= duration) break;
    times.push_back(std::chrono::round<Nanos>(Seconds(time)));
  }
  return times;
}

}  // namespace sandpool::load
