// The handlers of protocol/ops/daemon.h. That of `upgrade` is the server's own, in server/upgrade.cpp.
#include <unistd.h>
#include <algorithm>

#include "core/logs/log.h"
#include "server/ops/handlers.h"

namespace sandpool::server {
namespace {

using pool::Phase;

protocol::Times times_of(const Latencies& latencies) {
  const Latencies::Summary& times = latencies.summary();
  if (times.count == 0) return {};
  return {times.count, times.sum, times.p50, times.p90, times.p99, times.max};
}

protocol::ForkServerStats describe(const templates::ForkServerManager::Report& report) {
  return {report.pid != 0, unless_empty(report.why_not), report.failed, unless_zero(report.pid), report.forks,
          report.servers};
}

protocol::PoolStats describe(const pool::Pool::Report& report) {
  const templates::Template& of = *report.of;
  const pool::PoolCounts& counts = report.counts;
  protocol::PoolStats stats{.template_name = counts.name,
                            .backend = of.settings->backend,
                            .isolation = of.isolation,
                            .kind = std::string(of.kind),
                            .promoted = of.kind == "promoted",
                            .update_failed = of.loaded && of.failure,
                            .state = of.wake       ? "asleep"
                                     : of.building ? "building"
                                                   : "failed",
                            .blocked = unless_empty(report.blocked),
                            .step = unless_empty(of.step),
                            .warm = counts.in(Phase::warm),
                            .starting = counts.on_the_way() + counts.in(Phase::requested),
                            .leased = counts.in(Phase::leased),
                            .stopping = counts.in(Phase::stopping),
                            .spare = counts.in(Phase::spare),
                            .waiting = counts.waiting + counts.slots_awaited,
                            .hits = counts.hits,
                            .misses = counts.misses,
                            .warm_target = counts.target,
                            .warm_min = counts.sizes.warm,
                            .warm_max = counts.sizes.warm_max,
                            .max = counts.sizes.max,
                            .refill = report.refill,
                            .acquire = times_of(report.timings->acquire),
                            .restore = times_of(report.timings->restore),
                            .exec = times_of(report.timings->exec),
                            .memory_bytes = report.memory,
                            .frames = report.traffic.frames_sent,
                            .writes = report.traffic.writes,
                            .lane_bytes = report.traffic.lane_bytes,
                            .failures = counts.failures,
                            .last_failure = unless_empty(counts.last_failure)};
  stats.image = unless_empty(of.image);
  if (of.forks) stats.fork_server = describe(of.forks->report());
  if (!of.loaded) return stats;
  stats.state = "ready";
  stats.snapshot = of.loaded->origin->id();
  stats.shares_memory = of.loaded->snapshot->shares_memory();
  stats.missing_layers.emplace();
  for (const auto& layer : of.loaded->origin->backend->missing_layers()) stats.missing_layers->push_back(layer.first);
  return stats;
}

/// A fork server works for the machines that it makes.
Millis machines_cpu(const templates::Registry& templates, const supervisor::Supervisor& supervisor) {
  std::chrono::nanoseconds total = io::cpu_of_ended_children() + supervisor.cpu();
  for (const auto& one : templates.all()) total += io::usage_of(one->forks ? one->forks->report().pid : 0).cpu;
  return std::chrono::duration_cast<Millis>(total);
}

protocol::Stats stats(Request& request, protocol::Empty /*arguments*/, const Router& router, const Config& config,
                      const DaemonFacts& facts, const pool::Pool& pool, const templates::Registry& templates,
                      store::AsyncStore& store, const machine::Loader& loader, machine::DiskWatch& disk,
                      const network::Traffic& traffic, const supervisor::Supervisor& supervisor) {
  const std::vector<pool::Pool::Report> reports = pool.reports(request.owner());
  const auto weakest =
      std::ranges::min(reports, {}, [](const auto& report) { return vmm::strength_of(report.of->isolation); }).of;
  const store::Store::Usage usage = store.blocking().usage();
  const machine::DiskSpace space = disk.look();
  const jail::MissingLayers& missing = jail::Jail::of(config).missing_layers();
  const io::Usage own = io::usage_of(getpid());
  protocol::Stats stats{.store = {store.count(store::kCheckpoint), store.count(store::kSandbox), usage.bytes,
                                  usage.base_bytes, config.checkpoints.quota, loader.shared_bytes()},
                        .backend = weakest->settings->backend,
                        .isolation = weakest->isolation,
                        .missing_layers = {missing.begin(), missing.end()},
                        .draining = router.drained() || router.stopping(),
                        .disk_full = space.full,
                        .disk_free_bytes = space.free_bytes,
                        .event_loop = std::string(io::engine()),
                        .batching = config.batching,
                        .connections = facts.connections,
                        .reloads = facts.reloads,
                        .reload_failure = facts.reload_failure,
                        .memory_budget_bytes = pool.memory_budget(),
                        .memory_free_bytes = pool.free_memory(),
                        .daemon_cpu = std::chrono::duration_cast<Millis>(own.cpu),
                        .machines_cpu = machines_cpu(templates, supervisor),
                        .daemon_memory_bytes = own.memory,
                        .uptime = elapsed(facts.began),
                        .supervisor_pid = unless_zero(supervisor.last_pid()),
                        .network_sent_bytes = traffic.sent,
                        .network_received_bytes = traffic.received};
  for (const pool::Pool::Report& report : reports) stats.pools.push_back(describe(report));
  if (request.is_from_operator()) stats.requests = router.stats();  // they show what other owners do
  return stats;
}

protocol::Drained drain(Request& /*request*/, protocol::Drain arguments, Router& router,
                        const sandboxes::Sandboxes& sandboxes, const StateDir& state_dir) {
  if (router.drained() == arguments.undo) log::info(arguments.undo ? "no longer draining" : "draining");
  router.set_drained(!arguments.undo);
  // A host whose disk has failed must drain too.
  io::contain([&] { state_dir.note_drained(router.drained() && !router.stopping()); });
  return {sandboxes.count() + sandboxes.waiting()};
}

}  // namespace

void add_daemon_ops(Router& router, const Config& config, const DaemonFacts& facts,
                    const sandboxes::Sandboxes& sandboxes, const pool::Pool& pool, const templates::Registry& templates,
                    store::AsyncStore& store, const machine::Loader& loader, machine::DiskWatch& disk,
                    const network::Traffic& traffic, StateDir& state_dir) {
  router.add<"stats">(stats, router, config, facts, pool, templates, store, loader, disk, traffic,
                      state_dir.supervisor());
  router.add<"drain">(drain, router, sandboxes, state_dir);
}

}  // namespace sandpool::server
