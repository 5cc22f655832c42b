// The chaos scenario: its schedule of faults, what a run finds, and the verdict on that. See docs/load.md.
#pragma once

#include "bench/load/load.h"

namespace sandpool::load::chaos {

enum class FaultKind : uint8_t {
  kill,
  stop,
  stop_and_continue,
  drop_mid_frame,
  drop_mid_upload,
  drop_mid_stream,
  drop_mid_fork,
  drop_queued,
  descriptor_limit,
  connection_flood,
  disk_full,
};
inline constexpr std::array<std::string_view, 11> kFaultNames{
    "kill",          "stop",        "stop_and_continue", "drop_mid_frame",   "drop_mid_upload", "drop_mid_stream",
    "drop_mid_fork", "drop_queued", "descriptor_limit",  "connection_flood", "disk_full"};

enum class Job : uint8_t { run, agent, files, disk, checkpoint, fork, pause, detached };
inline constexpr std::array<std::string_view, 8> kJobNames{"run",        "agent", "files", "disk",
                                                           "checkpoint", "fork",  "pause", "detached"};

struct PlannedFault {
  Millis at{};  ///< From the start of the faults.
  FaultKind kind{};
  Millis lasts{};     ///< For the kinds that are undone.
  uint64_t dice = 0;  ///< Decides the rest, such as which process is hit.
  bool operator==(const PlannedFault&) const = default;
};

/// In order of time, and with every kind, however short the plan. The same seed and duration give the same planned.
std::vector<PlannedFault> plan_faults(const Plan& plan);

/// How long each daemon lives in a run of crashes.
std::vector<Millis> plan_lifetimes(const Plan& plan);

/// What the daemon and its supervisor hold while they are at rest.
struct Levels {
  uint64_t descriptors = 0;
  uint64_t processes = 0;
  uint64_t mounts = 0;
  uint64_t cgroups = 0;
  uint64_t files = 0;
  uint64_t disk_bytes = 0;
  uint64_t memory_bytes = 0;
  bool operator==(const Levels&) const = default;
};

struct Gauge {
  std::string_view name;
  uint64_t Levels::*level;
  uint64_t allowance = 0;  ///< How far it may rise. docs/load.md gives the reasons.

  std::string format(uint64_t value) const {
    return name.ends_with("_bytes") ? format_size(value) : std::to_string(value);
  }
};
inline constexpr std::array<Gauge, 7> kGauges{{{"descriptors", &Levels::descriptors},
                                               {"processes", &Levels::processes},
                                               {"mounts", &Levels::mounts},
                                               {"cgroups", &Levels::cgroups},
                                               {"files", &Levels::files},
                                               {"disk_bytes", &Levels::disk_bytes, 8 * kMiB},
                                               {"memory_bytes", &Levels::memory_bytes, 16 * kMiB}}};

struct JobCount {
  uint64_t ok = 0;
  uint64_t failed = 0;
};

struct Findings {
  Plan plan;
  std::string backend;
  std::string isolation;
  Nanos elapsed{};
  bool interrupted = false;
  uint64_t crashes = 0;
  std::array<uint64_t, kFaultNames.size()> faults{};  ///< Those that took effect.
  std::array<JobCount, kJobNames.size()> jobs{};      ///< Those that began under faults.
  std::vector<ErrorCount> requests;                   ///< By outcome, "ok" included; the commonest first.
  std::optional<Levels> before;
  std::optional<Levels> after;
  std::vector<std::string> incidents;  ///< What the figures do not show, such as the daemon's end.
  std::string log;                     ///< The path of the daemon's log, which is kept if there is a problem.
};

enum class Verdict : uint8_t { passed, failed, wrong_answer, interrupted };
inline constexpr std::array<std::string_view, 4> kVerdictNames{"passed", "failed", "wrong_answer", "interrupted"};
inline std::string_view name_of(Verdict verdict) { return kVerdictNames.at(static_cast<size_t>(verdict)); }

/// Whether a single request with this outcome fails the run.
bool is_fatal(std::string_view outcome);
/// A sentence for each level that has risen beyond its allowance.
std::vector<std::string> leaks_between(const Levels& before, const Levels& after);
std::vector<std::string> problems_in(const Findings& findings);
Verdict verdict_on(const Findings& findings);

/// Moves this process into a mount namespace of its own and takes charge of all its children, so it must have no other
/// thread or child. Throws Failure only if it cannot start.
Findings run(const Plan& plan, const std::atomic<bool>& interrupted);

}  // namespace sandpool::load::chaos
