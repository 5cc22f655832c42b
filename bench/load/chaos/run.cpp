// A chaos run from start to end: warm up, measure, work under faults, recover, and measure again.
#include <algorithm>
#include <deque>
#include <future>
#include <thread>

#include "bench/load/chaos/faults.h"
#include "bench/load/chaos/resident.h"
#include "core/scope_exit.h"
#include "core/text.h"

namespace sandpool::load::chaos {
namespace {

/// With its spare.
constexpr uint64_t kLargestReserve = 3;
constexpr Millis kGlance{100};
constexpr Millis kAfterFailure{200};
/// The first run on a host builds the template.
constexpr Millis kBuildPatience = std::chrono::minutes(15);
constexpr Millis kSteadyFor = std::chrono::seconds(2);
/// A machine that was stopped, or that started under a low limit, may still fail the first job that meets it.
constexpr int kTriesAtRest = 4;

class ChaosRun {
 public:
  ChaosRun(const Plan& plan, const std::atomic<bool>& interrupted)
      : plan_(plan), interrupted_(interrupted), planned_(plan_faults(plan)), daemon_(plan), state_{{plan_}, {plan}} {
    plan_.socket = daemon_.socket();
  }

  Findings run() {
    const TimePoint start = Clock::now();
    Findings& findings = state_.findings;
    std::future<void> steps = std::async(std::launch::async, [this] { go_through(); });
    while (steps.wait_for(plan_.crashes > 0 ? Millis(1) : kGlance) != std::future_status::ready) {
      // Here, as a daemon ends with the thread that has started it.
      if (crash_is_due_) {
        daemon_.crash();
        crash_is_due_ = false;
      }
      if (interrupted_ || daemon_.ended()) state_.calm = state_.abandon = true;
    }
    try {
      steps.get();
    } catch (const std::exception& exception) {
      if (!interrupted_ && !daemon_.ended()) findings.incidents.push_back(printable(exception.what()));
    }
    findings.interrupted = interrupted_;
    for (std::string& incident : daemon_.stop()) findings.incidents.push_back(std::move(incident));
    if (findings.backend.empty()) {
      if (interrupted_) throw Failure(Code::cancelled, "interrupted before the run began");
      throw Failure(Code::unavailable, join(findings.incidents, "; "));
    }
    findings.elapsed = Clock::now() - start;
    std::ranges::sort(findings.requests, std::greater(), &ErrorCount::count);
    if (!problems_in(findings).empty()) findings.log = daemon_.keep_log();
    return std::move(findings);
  }

 private:
  Millis patience() const { return plan_.wait + plan_.timeout; }

  void go_through() {
    await_template();
    do_every_job("before the faults");
    const Levels before = state_.findings.before.emplace(steady_levels());
    plan_.crashes > 0 ? work_through_crashes() : work_under_faults();
    if (std::ranges::any_of(state_.findings.requests, is_fatal, &ErrorCount::code)) return;
    state_.calm = state_.abandon.load();
    await_template();
    clear_out();
    do_every_job("once the faults had stopped");
    // What is freed in the background is no leak.
    poll(patience(), [&] { return leaks_between(before, state_.findings.after.emplace(steady_levels())).empty(); });
  }

  bool poll(Millis limit, const std::function<bool()>& condition) const {
    for (const TimePoint deadline = Clock::now() + limit;; std::this_thread::sleep_for(kGlance)) {
      if (state_.abandon) throw Failure(Code::cancelled, "the run was cut short");
      if (condition()) return true;
      if (Clock::now() > deadline) return false;
    }
  }

  void await_template() {
    std::optional<Caller> probe;
    const bool listens = poll(patience(), [&] { return !fault_of([&] { probe.emplace(state_); }); });
    if (!listens || !probe) throw Failure(Code::timeout, "the daemon does not listen");
    protocol::Value pool;
    poll(kBuildPatience, [&] {
      pool = probe->ask("stats", Clock::now() + patience())["pools"].items().at(0);
      return pool["state"].text() != "building";
    });
    if (pool["state"].text() != "ready") {
      throw Failure(Code::template_failed,
                    "the template was not built: " +
                        (pool["last_failure"].is_nil() ? "it took too long" : pool["last_failure"].text()));
    }
    state_.findings.backend = printable(pool["backend"].text());
    state_.findings.isolation = printable(pool["isolation"].text());
  }

  uint64_t next_key() { return mix(mix(~plan_.seed) + tickets_++); }

  void do_every_job(std::string_view when) {
    refill_from_fork_server();
    Workload tenant(state_);
    for (size_t job = 0; job < kJobNames.size(); ++job) {
      for (int tries = 1; const auto fault = tenant.work(static_cast<Job>(job), next_key()); ++tries) {
        if (tries < kTriesAtRest && tenant.connected() && !is_fatal(fault->code)) continue;
        throw Failure(Code::unavailable, cat("the daemon did not serve ", when, ": the job ", kJobNames.at(job),
                                             " ended in ", fault->code, ": ", fault->what()));
      }
    }
  }

  /// Levels can be compared only if the whole reserve comes from one fork server. A reload starts that without delay.
  void refill_from_fork_server() {
    if (!plan_.fork_server || state_.findings.isolation != "emulated") return;
    kill(daemon_.pid(), SIGHUP);
    Workload tenant(state_);
    uint64_t forked = 0;
    protocol::Value server;
    const bool refilled = poll(patience(), [&] {
      tenant.work(Job::run, next_key());
      server = tenant.request("stats")["pools"].items().at(0)["fork_server"];
      forked = server["in_use"].flag() ? forked + 1 : 0;
      return forked > kLargestReserve;
    });
    if (!refilled) throw Failure(Code::unavailable, "no fork server is in use: " + printable(server["why_not"].text()));
  }

  /// Empty if it is at rest.
  static std::string unrest_in(const protocol::Value& stats) {
    const protocol::Value& pool = stats["pools"].items().at(0);
    std::vector<std::string> signs;
    const auto want = [&](const protocol::Value& figures, std::string_view name, uint64_t wanted) {
      if (figures[name].number() != wanted) signs.push_back(cat(name, " is ", figures[name].number()));
    };
    want(stats, "connections", 1);
    want(pool, "warm", pool["warm_target"].number());
    for (const char* name : {"starting", "leased", "stopping", "waiting"}) want(pool, name, 0);
    for (const char* name : {"checkpoints", "sandboxes", "memory_bytes"}) want(stats["store"], name, 0);
    return join(signs, ", ");
  }

  Levels steady_levels() {
    Caller probe(state_);
    Levels levels;
    std::string unrest;
    TimePoint since = Clock::now();
    const bool steady = poll(patience() + kSteadyFor, [&] {
      unrest = unrest_in(probe.ask("stats", Clock::now() + patience()));
      Levels last = std::exchange(levels, measure_levels(daemon_));
      last.memory_bytes = levels.memory_bytes;
      last.disk_bytes = levels.disk_bytes;
      // The daemon's meter opens a file now and then, so the lowest count is the true one.
      if (levels.descriptors == last.descriptors + 1) levels.descriptors = last.descriptors;
      if (!unrest.empty() || levels != last) since = Clock::now();
      return elapsed(since) >= kSteadyFor;
    });
    if (steady) return levels;
    throw Failure(Code::timeout, "the daemon did not come to rest: " + (unrest.empty() ? "its levels vary" : unrest));
  }

  void work_under_faults() {
    std::deque<Workload> tenants;
    while (tenants.size() < plan_.connections) tenants.emplace_back(state_).request("ping");
    FaultInjector injector(daemon_, state_);
    std::vector<std::future<void>> workers;
    std::vector<std::future<void>> injectors;
    const TimePoint start = Clock::now();
    try {
      for (Workload& tenant : tenants) workers.push_back(std::async(std::launch::async, [&] { work(tenant); }));
      for (size_t kind = 0; kind < kFaultNames.size(); ++kind) {
        injectors.push_back(
            std::async(std::launch::async, [&, kind] { inject_all(injector, static_cast<FaultKind>(kind), start); }));
      }
      for (auto& one : injectors) one.get();
    } catch (const std::exception&) {
      state_.calm = true;
      throw;
    }
    state_.rest_until(start + plan_.duration);
    state_.calm = true;
    for (auto& one : workers) one.get();
    // No sooner, because a request that waits for a stopped process must end all the same.
    injector.continue_all();
  }

  void work_through_crashes() {
    // It keeps the template in the store, which no short-lived daemon would have the time to copy there.
    Workload owner(state_);
    owner.request("checkpoint", {{"sandbox", owner.request("acquire")["sandbox"]}});
    std::vector<std::future<void>> residents;
    residents.reserve(plan_.connections);
    for (uint64_t i = 0; i < plan_.connections; ++i)
      residents.push_back(std::async(std::launch::async, [this, i] { Resident(state_, i).live(); }));
    const ScopeExit calm_down([this] { state_.calm = true; });
    for (const Millis lifetime : plan_lifetimes(plan_)) {
      state_.rest_until(Clock::now() + lifetime);
      if (state_.calm) break;
      for (crash_is_due_ = true; crash_is_due_;) std::this_thread::sleep_for(Millis(1));
      ++state_.findings.crashes;
    }
    state_.calm = true;
    for (auto& one : residents) one.get();
  }

  void work(Workload& tenant) {
    while (!state_.calm && tenant.connected()) {
      const uint64_t key = next_key();
      const size_t job = key % kJobNames.size();
      const std::optional<Fault> fault = tenant.work(static_cast<Job>(job), key);
      {
        const std::lock_guard lock(state_.mutex);
        JobCount& count = state_.findings.jobs.at(job);
        ++(fault ? count.failed : count.ok);
      }
      if (fault) state_.rest_until(Clock::now() + kAfterFailure);
    }
    if (tenant.hung_up_on()) state_.count("hung_up", "the daemon closed a connection that was in use");
  }

  // A strike that is late comes as soon as it can. Only a kind that has yet to take effect outlasts the duration.
  void inject_all(FaultInjector& injector, FaultKind kind, TimePoint start) {
    uint64_t& landed = state_.findings.faults.at(static_cast<size_t>(kind));
    const auto over = [&] {
      return state_.calm || elapsed(start) >= plan_.duration + (landed == 0 ? patience() : Millis(0));
    };
    for (PlannedFault strike : planned_) {
      if (strike.kind != kind) continue;
      for (state_.rest_until(start + strike.at); !over(); strike.dice = mix(strike.dice + 1)) {
        if (injector.strike(strike)) {
          ++landed;
          break;
        }
        state_.rest_until(Clock::now() + kAfterFailure);
      }
    }
  }

  /// Removes what rightly outlives a connection. Anything else must go by itself.
  void clear_out() {
    poll(patience(), [&] {
      return !fault_of([&] {
        Workload owner(state_);
        const protocol::Value listed = owner.request("list");
        for (const protocol::Value& one : listed["sandboxes"].items()) {
          if (one["detached"].flag() || !one["reclaim_ms"].is_nil())
            owner.request("release", {{"sandbox", one["sandbox"]}});
        }
        const protocol::Value stored = owner.request("list_checkpoints");
        for (const protocol::Value& one : stored["checkpoints"].items())
          owner.request("delete_checkpoint", {{"checkpoint", one["checkpoint"]}});
      });
    });
  }

  Plan plan_;
  const std::atomic<bool>& interrupted_;
  const std::vector<PlannedFault> planned_;
  DaemonUnderTest daemon_;
  RunState state_;
  std::atomic<uint64_t> tickets_{0};
  std::atomic<bool> crash_is_due_{false};
};

}  // namespace

Findings run(const Plan& plan, const std::atomic<bool>& interrupted) { return ChaosRun(plan, interrupted).run(); }

}  // namespace sandpool::load::chaos
