// `list` and `stats`.
#include <unistd.h>

#include "server/ops.h"

namespace sandpool::server {
namespace {

using pool::Phase;
using protocol::Map;
using protocol::Value;

Value text_or_nil(const std::string& text) { return text.empty() ? Value() : Value(text); }

Map describe(const Latencies& latencies) {
  const Latencies::Summary& times = latencies.summary();
  const auto known = [&](uint64_t time) { return times.count > 0 ? Value(time) : Value(); };
  return {{"count", times.count},    {"sum", times.sum},        {"p50", known(times.p50)},
          {"p90", known(times.p90)}, {"p99", known(times.p99)}, {"max", known(times.max)}};
}

Map describe(const pool::Pool::Report& report) {
  const pool::PoolCounts& counts = report.counts;
  return {{"template", counts.name},
          {"backend", report.backend->name()},
          {"isolation", report.backend->isolation()},
          {"shares_memory", report.snapshot != nullptr ? Value(report.snapshot->shares_memory()) : Value()},
          {"state", report.state},
          {"step", text_or_nil(report.step)},
          {"warm", counts.in(Phase::warm)},
          {"starting", counts.on_the_way()},
          {"leased", counts.in(Phase::leased)},
          {"stopping", counts.in(Phase::stopping)},
          {"spare", counts.in(Phase::spare)},
          {"waiting", counts.waiting},
          {"hits", counts.hits},
          {"misses", counts.misses},
          {"warm_target", counts.target},
          {"warm_min", counts.sizes.warm},
          {"warm_max", counts.sizes.warm_max},
          {"max", counts.sizes.max},
          {"refill_ms", report.refill ? protocol::to_value(*report.refill) : Value()},
          {"acquire_us", describe(report.timings->acquire)},
          {"restore_us", describe(report.timings->restore)},
          {"exec_us", describe(report.timings->exec)},
          {"memory_bytes", report.memory},
          {"frames", report.traffic.frames_sent},
          {"writes", report.traffic.writes},
          {"lane_bytes", report.traffic.lane_bytes},
          {"failures", counts.failures},
          {"last_failure", text_or_nil(counts.last_failure)}};
}

}  // namespace

void list(Request& request, Services& services) {
  const TimePoint now = Clock::now();
  protocol::Array sandboxes;
  for (const pool::Lease* lease : services.leases.list(request.owner(), request.parse<protocol::List>().labels)) {
    const pool::Meter::Reading& reading = services.pool.reading(lease->slot);
    sandboxes.emplace_back(Map{{"sandbox", lease->id},
                               {"template", lease->settings->name},
                               {"state", "running"},
                               {"isolation", lease->isolation},
                               {"detached", lease->terms.detached},
                               {"labels", protocol::to_value(lease->terms.labels)},
                               {"age_ms", protocol::to_value(elapsed(lease->began, now))},
                               {"ttl_ms", protocol::to_value(elapsed(now, lease->expires))},
                               {"cpu_ms", protocol::to_value(std::chrono::duration_cast<Millis>(reading.usage.cpu))},
                               {"cpu_percent", static_cast<uint64_t>(reading.cores * 100)},
                               {"memory_bytes", reading.usage.memory},
                               {"host_pid", lease->pid}});
  }
  request.reply({{"sandboxes", std::move(sandboxes)}});
}

void stats(Request& request, Services& services) {
  request.parse<protocol::Empty>();
  protocol::Array pools;
  for (const pool::Pool::Report& report : services.pool.reports()) pools.emplace_back(describe(report));
  request.reply({{"pools", std::move(pools)},
                 {"backend", services.pool.weakest_backend().name()},
                 {"isolation", services.pool.weakest_backend().isolation()},
                 {"batching", services.config.batching},
                 {"connections", services.connections},
                 {"memory_budget_bytes", services.pool.memory_budget()},
                 {"daemon_memory_bytes", io::usage_of(getpid()).memory},
                 {"uptime_ms", protocol::to_value(elapsed(services.began))}});
}

}  // namespace sandpool::server
