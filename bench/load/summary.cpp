// From samples to figures, and the words for them.
#include <algorithm>
#include <cstdio>

#include "bench/load/load.h"
#include "core/text.h"

namespace sandpool::load {
namespace {

std::string format_rate(double rate) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.7g/s", rate);
  return text.data();
}

}  // namespace

Nanos nearest_rank(std::span<const Nanos> sorted, uint64_t per_mille) {
  if (sorted.empty()) return {};
  // In integers, because a product of doubles can land just above a whole rank.
  const uint64_t rank = (sorted.size() * per_mille + 999) / 1000;
  return sorted[std::clamp<uint64_t>(rank, 1, sorted.size()) - 1];
}

Percentiles percentiles(std::vector<Nanos> values) {
  std::ranges::sort(values);
  return {.count = values.size(),
          .p50 = nearest_rank(values, 500),
          .p90 = nearest_rank(values, 900),
          .p99 = nearest_rank(values, 990),
          .p999 = nearest_rank(values, 999),
          .max = nearest_rank(values, 1000)};
}

Summary summarise(const Outcome& outcome) {
  std::vector<Nanos> latency;
  std::vector<Nanos> service;
  std::vector<Nanos> failures;
  uint64_t hits = 0;
  for (const Sample& sample : outcome.samples) {
    (sample.ok ? latency : failures).push_back(sample.latency);
    if (sample.ok) service.push_back(sample.service);
    if (sample.warm) ++hits;
  }

  Summary summary{
      .sent = outcome.samples.size(), .ok = latency.size(), .failed = failures.size(), .unsent = outcome.unsent};
  for (const ErrorCount& error : outcome.errors) {
    if (error.code == kWrongAnswer) summary.wrong = error.count;
  }
  const double seconds = std::chrono::duration<double>(outcome.elapsed).count();
  if (seconds > 0) summary.throughput = static_cast<double>(summary.ok) / seconds;
  if (outcome.plan.scenario == Scenario::bulk)
    summary.bytes_per_second = summary.throughput * 2 * static_cast<double>(outcome.plan.size);
  if (outcome.plan.scenario != Scenario::ping && summary.sent > 0)
    summary.hit_rate = static_cast<double>(hits) / static_cast<double>(summary.sent);
  summary.latency = percentiles(std::move(latency));
  summary.service = percentiles(std::move(service));
  summary.failure_latency = percentiles(std::move(failures));
  return summary;
}

std::string format_latency(Nanos time) {
  double amount = static_cast<double>(time.count()) / 1000;
  const char* unit = "µs";
  for (const char* larger : {"ms", "s"}) {
    if (amount < 999.5) break;
    amount /= 1000;
    unit = larger;
  }
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.*f %s", amount < 9.995 ? 2 : amount < 99.95 ? 1 : 0, amount, unit);
  return text.data();
}

std::string describe(const Plan& plan) {
  std::string text(name_of(plan.scenario));
  if (plan.scenario == Scenario::bulk) text += cat(" of ", format_size(plan.size));
  if (plan.scenario != Scenario::ping && plan.template_name != "default")
    text += cat(" on ", quote(plan.template_name));
  if (plan.mode == Mode::closed) text += ", closed loop";
  if (plan.mode == Mode::poisson) text += cat(", poisson at ", format_rate(plan.rate));
  if (plan.mode == Mode::burst) text += cat(", bursts of ", plan.burst, " at ", format_rate(plan.rate));
  if (plan.mode == Mode::ramp) text += cat(", ramp from ", format_rate(plan.rate), " to ", format_rate(plan.ramp_to));
  return cat(text, ", ", plan.connections, plan.connections == 1 ? " connection" : " connections");
}

}  // namespace sandpool::load
