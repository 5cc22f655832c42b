// What counts as a problem in a chaos run.
#include <algorithm>

#include "bench/load/chaos/chaos.h"
#include "core/text.h"

namespace sandpool::load::chaos {
namespace {

/// Far below what any host manages, as speed is not the question.
constexpr Millis kTimeForEachJob = std::chrono::seconds(10);
/// In a shorter run, bad luck could defeat every job of one kind.
constexpr Millis kTimeForEveryKind = std::chrono::minutes(3);

void add_shortfalls(const Findings& findings, std::vector<std::string>& problems) {
  if (!findings.before || !findings.after) problems.emplace_back("the levels were not measured");
  if (findings.plan.crashes > 0) {
    const auto done = std::ranges::find(findings.requests, "ok", &ErrorCount::code);
    if (done == findings.requests.end() || done->count < findings.plan.crashes)
      problems.emplace_back("too little work succeeded");
    return;
  }
  for (size_t i = 0; i < kFaultNames.size(); ++i) {
    if (findings.faults.at(i) == 0) problems.push_back(cat("the fault ", kFaultNames.at(i), " never took effect"));
  }
  uint64_t done = 0;
  for (size_t i = 0; i < kJobNames.size(); ++i) {
    done += findings.jobs.at(i).ok;
    if (findings.jobs.at(i).ok == 0 && findings.plan.duration >= kTimeForEveryKind)
      problems.push_back(cat("too little work succeeded: no job of the kind ", kJobNames.at(i)));
  }
  const uint64_t needed = std::max<uint64_t>(findings.plan.duration / kTimeForEachJob, 1);
  if (done < needed) problems.push_back(cat("too little work succeeded: ", done, " jobs, and it takes ", needed));
}

}  // namespace

bool is_fatal(std::string_view outcome) {
  return outcome == kWrongAnswer || outcome == "internal" || outcome == "no_answer" || outcome == "hung_up";
}

std::vector<std::string> leaks_between(const Levels& before, const Levels& after) {
  std::vector<std::string> leaks;
  for (const Gauge& gauge : kGauges) {
    if (after.*gauge.level <= before.*gauge.level + gauge.allowance) continue;
    leaks.push_back(
        cat(gauge.name, " rose from ", gauge.format(before.*gauge.level), " to ", gauge.format(after.*gauge.level)));
  }
  return leaks;
}

std::vector<std::string> problems_in(const Findings& findings) {
  std::vector<std::string> problems = findings.incidents;
  for (const ErrorCount& outcome : findings.requests) {
    if (is_fatal(outcome.code)) problems.push_back(cat(outcome.code, " (", outcome.count, "): ", outcome.example));
  }
  // A run that was cut short is bound to lack something.
  if (problems.empty() && !findings.interrupted) add_shortfalls(findings, problems);
  if (findings.before && findings.after) {
    for (std::string& leak : leaks_between(*findings.before, *findings.after)) problems.push_back(std::move(leak));
  }
  return problems;
}

Verdict verdict_on(const Findings& findings) {
  if (std::ranges::count(findings.requests, kWrongAnswer, &ErrorCount::code) > 0) return Verdict::wrong_answer;
  if (findings.interrupted) return Verdict::interrupted;
  return problems_in(findings).empty() ? Verdict::passed : Verdict::failed;
}

}  // namespace sandpool::load::chaos
