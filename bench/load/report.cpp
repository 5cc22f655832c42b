// A run's figures as text for people, and as JSON for scripts.
#include "bench/load/report.h"

#include <cstdio>

#include "client/cli/output.h"
#include "core/text.h"

namespace sandpool::load {
namespace {

using protocol::Map;
using protocol::Value;
using Rows = std::vector<std::vector<std::string>>;

std::string decimal(double number, int places) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.*f", places, number);
  return text.data();
}

void add_row(Rows& rows, const char* name, const Percentiles& times) {
  if (times.count == 0) return;
  rows.push_back({name});
  for (const Nanos time : {times.p50, times.p90, times.p99, times.p999, times.max})
    rows.back().push_back(format_latency(time));
}

void print_section(const Rows& rows) {
  if (rows.size() == 1) return;
  cli::print_line("");
  cli::print_table(rows);
}

double micros(Nanos time) { return std::chrono::duration<double, std::micro>(time).count(); }

Value to_json(const Percentiles& times) {
  if (times.count == 0) return {};
  return Map{{"p50", micros(times.p50)},
             {"p90", micros(times.p90)},
             {"p99", micros(times.p99)},
             {"p99_9", micros(times.p999)},
             {"max", micros(times.max)}};
}

Value only_if(bool applies, const Value& value) { return applies ? value : Value(); }

Value to_json(const Plan& plan) {
  const bool open = plan.mode != Mode::closed;
  const bool leases = plan.scenario != Scenario::ping;
  return Map{{"scenario", name_of(plan.scenario)},
             {"mode", name_of(plan.mode)},
             {"rate", only_if(open, plan.rate)},
             {"ramp_to", only_if(plan.mode == Mode::ramp, plan.ramp_to)},
             {"burst", only_if(plan.mode == Mode::burst, plan.burst)},
             {"connections", plan.connections},
             {"duration_ms", plan.duration.count()},
             {"count", plan.count ? Value(*plan.count) : Value()},
             {"grace_ms", only_if(open, plan.grace.count())},
             {"template", only_if(leases, plan.template_name)},
             {"wait_ms", only_if(leases, plan.wait.count())},
             {"timeout_ms", plan.timeout.count()},
             {"size", only_if(plan.scenario == Scenario::bulk, plan.size)},
             {"seed", plan.seed}};
}

Value to_json(const std::optional<chaos::Levels>& levels) {
  if (!levels) return {};
  Map fields;
  for (const chaos::Gauge& gauge : chaos::kGauges) fields.emplace_back(gauge.name, (*levels).*gauge.level);
  return fields;
}

}  // namespace

void print_text_report(const Outcome& outcome, const Summary& summary) {
  Rows facts{{"load", describe(outcome.plan)},
             {"isolation", outcome.isolation},
             {"elapsed", cat(format_latency(outcome.elapsed), " (ending: ", name_of(outcome.ending), ")")},
             {"requests", cat(summary.sent, " sent, ", summary.ok, " ok, ", summary.failed, " failed (", summary.wrong,
                              " wrong), ", summary.unsent, " unsent")},
             {"throughput", decimal(summary.throughput, 2) + "/s"}};
  if (outcome.plan.scenario == Scenario::bulk)
    facts.push_back({"transfer", format_size(static_cast<uint64_t>(summary.bytes_per_second)) + "/s"});
  if (summary.hit_rate) facts.push_back({"hit rate", decimal(*summary.hit_rate * 100, 1) + "%"});
  if (const auto& cost = outcome.cost) {
    facts.push_back(
        {"CPU for each", cat(format_latency(cost->daemon + cost->machine), " (", format_latency(cost->daemon),
                             " in the daemon, ", format_latency(cost->machine), " in its VMM and jail)")});
  }
  cli::print_table(facts);

  Rows times{{"TIME", "P50", "P90", "P99", "P99.9", "MAX"}};
  add_row(times, "latency", summary.latency);
  if (outcome.plan.mode != Mode::closed) add_row(times, "service", summary.service);
  add_row(times, "failures", summary.failure_latency);
  print_section(times);

  Rows errors{{"ERROR", "COUNT", "EXAMPLE"}};
  for (const ErrorCount& error : outcome.errors) errors.push_back({error.code, cat(error.count), error.example});
  print_section(errors);
}

void print_json_report(const Outcome& outcome, const Summary& summary) {
  Map errors;
  for (const ErrorCount& error : outcome.errors)
    errors.emplace_back(error.code, Map{{"count", error.count}, {"example", error.example}});
  cli::print_json(Map{{"plan", to_json(outcome.plan)},
                      {"isolation", outcome.isolation},
                      {"ending", name_of(outcome.ending)},
                      {"elapsed_us", micros(outcome.elapsed)},
                      {"cpu_us_each", outcome.cost ? Value(Map{{"daemon", micros(outcome.cost->daemon)},
                                                               {"machine", micros(outcome.cost->machine)}})
                                                   : Value()},
                      {"sent", summary.sent},
                      {"ok", summary.ok},
                      {"failed", summary.failed},
                      {"wrong", summary.wrong},
                      {"unsent", summary.unsent},
                      {"throughput", summary.throughput},
                      {"bytes_per_second", only_if(outcome.plan.scenario == Scenario::bulk, summary.bytes_per_second)},
                      {"hit_rate", summary.hit_rate ? Value(*summary.hit_rate) : Value()},
                      {"latency_us", to_json(summary.latency)},
                      {"service_us", to_json(summary.service)},
                      {"failure_latency_us", to_json(summary.failure_latency)},
                      {"errors", std::move(errors)}});
}

void print_text_report(const chaos::Findings& findings) {
  const Plan& plan = findings.plan;
  Rows facts{
      {"load", cat("chaos for ", plan.crashes > 0 ? cat(findings.crashes, " crashes") : format_duration(plan.duration),
                   ", ", plan.connections, " connections")},
      {"seed", cat(plan.seed)},
      {"back end", cat(findings.backend, " (", findings.isolation, ")")},
      {"elapsed", format_latency(findings.elapsed)}};
  if (!findings.log.empty()) facts.push_back({"log", printable(findings.log)});
  cli::print_table(facts);

  Rows faults{{"FAULT", "COUNT"}};
  for (size_t i = 0; i < findings.faults.size(); ++i)
    faults.push_back({cat(chaos::kFaultNames.at(i)), cat(findings.faults.at(i))});
  if (plan.crashes == 0) print_section(faults);

  Rows jobs{{"JOB", "OK", "FAILED"}};
  for (size_t i = 0; i < findings.jobs.size(); ++i)
    jobs.push_back({cat(chaos::kJobNames.at(i)), cat(findings.jobs.at(i).ok), cat(findings.jobs.at(i).failed)});
  if (plan.crashes == 0) print_section(jobs);

  Rows requests{{"OUTCOME", "REQUESTS", "EXAMPLE"}};
  for (const ErrorCount& one : findings.requests) requests.push_back({one.code, cat(one.count), one.example});
  print_section(requests);

  Rows levels{{"LEVEL", "BEFORE", "AFTER", "ALLOWANCE"}};
  for (const chaos::Gauge& gauge : chaos::kGauges) {
    const auto shown = [&](const auto& all) { return all ? gauge.format((*all).*gauge.level) : "-"; };
    levels.push_back({cat(gauge.name), shown(findings.before), shown(findings.after), gauge.format(gauge.allowance)});
  }
  print_section(levels);

  cli::print_line("");
  for (const std::string& problem : chaos::problems_in(findings)) cli::print_line("problem: " + problem);
  cli::print_line(cat("verdict: ", name_of(chaos::verdict_on(findings))));
}

void print_json_report(const chaos::Findings& findings) {
  Map faults;
  for (size_t i = 0; i < findings.faults.size(); ++i)
    faults.emplace_back(chaos::kFaultNames.at(i), findings.faults.at(i));
  Map jobs;
  for (size_t i = 0; i < findings.jobs.size(); ++i)
    jobs.emplace_back(chaos::kJobNames.at(i),
                      Map{{"ok", findings.jobs.at(i).ok}, {"failed", findings.jobs.at(i).failed}});
  Map requests;
  for (const ErrorCount& one : findings.requests)
    requests.emplace_back(one.code, Map{{"count", one.count}, {"example", only_if(!one.example.empty(), one.example)}});
  const std::vector<std::string> problems = chaos::problems_in(findings);
  cli::print_json(Map{{"scenario", name_of(findings.plan.scenario)},
                      {"seed", findings.plan.seed},
                      {"duration_ms", findings.plan.duration.count()},
                      {"connections", findings.plan.connections},
                      {"backend", findings.backend},
                      {"isolation", findings.isolation},
                      {"elapsed_us", micros(findings.elapsed)},
                      {"crashes", findings.crashes},
                      {"faults", std::move(faults)},
                      {"jobs", std::move(jobs)},
                      {"requests", std::move(requests)},
                      {"before", to_json(findings.before)},
                      {"after", to_json(findings.after)},
                      {"log", only_if(!findings.log.empty(), findings.log)},
                      {"problems", protocol::Array(problems.begin(), problems.end())},
                      {"verdict", name_of(chaos::verdict_on(findings))}});
}

}  // namespace sandpool::load
