// `list` and `stats`.
#include <unistd.h>

#include <algorithm>

#include "server/router.h"

namespace sandpool::server {
namespace {

using pool::Phase;
using protocol::Map;
using protocol::Value;

Value text_or_nil(const std::string& text) { return text.empty() ? Value() : Value(text); }

Map summarise(const Latencies& latencies) {
  const Latencies::Summary& times = latencies.summary();
  const auto known = [&](uint64_t time) { return times.count > 0 ? Value(time) : Value(); };
  return {{"count", times.count},    {"sum", times.sum},        {"p50", known(times.p50)},
          {"p90", known(times.p90)}, {"p99", known(times.p99)}, {"max", known(times.max)}};
}

Value missing_layers(const templates::Template& source) {
  if (!source.built) return {};
  protocol::Strings names;
  for (const auto& lack : source.built->origin->backend->missing_layers()) names.push_back(lack.first);
  return protocol::to_value(std::move(names));
}

Value in_ms(std::chrono::nanoseconds time) { return protocol::to_value(std::chrono::duration_cast<Millis>(time)); }

/// A fork server works for the machines that it makes.
std::chrono::nanoseconds machines_cpu(const templates::Registry& sources) {
  std::chrono::nanoseconds total = io::cpu_of_ended_children();
  for (size_t i = 0; i < sources.size(); ++i)
    total += io::usage_of(sources[i].forks ? sources[i].forks->report().pid : 0).cpu;
  return total;
}

Value summarise(const templates::ForkServerManager* supply) {
  if (supply == nullptr) return {};
  const templates::ForkServerManager::Report report = supply->report();
  return Map{{"in_use", report.pid != 0}, {"why_not", text_or_nil(report.why_not)},
             {"failed", report.failed},   {"host_pid", report.pid != 0 ? Value(report.pid) : Value()},
             {"sandboxes", report.forks}, {"servers", report.servers}};
}

Map summarise(const pool::Pool::Report& report) {
  const templates::Template& source = *report.source;
  const pool::PoolCounts& counts = report.counts;
  return {{"template", counts.name},
          {"backend", source.settings->backend},
          {"isolation", source.isolation},
          {"shares_memory", source.built ? Value(source.built->snapshot->shares_memory()) : Value()},
          {"fork_server", summarise(source.forks.get())},
          {"missing_layers", missing_layers(source)},
          {"kind", source.kind},
          {"promoted", source.kind == "promoted"},
          {"update_failed", source.built && source.failure},
          {"state", source.built      ? "ready"
                    : source.building ? "building"
                                      : "failed"},
          {"blocked", text_or_nil(report.blocked)},
          {"step", text_or_nil(source.step)},
          {"warm", counts.in(Phase::warm)},
          {"starting", counts.on_the_way() + counts.in(Phase::restoring)},
          {"leased", counts.in(Phase::leased)},
          {"stopping", counts.in(Phase::stopping)},
          {"spare", counts.in(Phase::spare)},
          {"waiting", counts.waiting + counts.placing},
          {"hits", counts.hits},
          {"misses", counts.misses},
          {"warm_target", counts.target},
          {"warm_min", counts.sizes.warm},
          {"warm_max", counts.sizes.warm_max},
          {"max", counts.sizes.max},
          {"refill_ms", report.refill ? protocol::to_value(*report.refill) : Value()},
          {"acquire_us", summarise(source.timings.acquire)},
          {"restore_us", summarise(source.timings.restore)},
          {"exec_us", summarise(source.timings.exec)},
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
  const auto wanted = request.parse<protocol::List>();
  const auto known = [](uint64_t figure) { return figure != 0 ? Value(figure) : Value(); };
  for (const sandboxes::Lease* lease :
       wanted.sandbox ? std::vector<const sandboxes::Lease*>{&services.leases.find(request.owner(), *wanted.sandbox)}
                      : services.leases.list(request.owner(), wanted.labels)) {
    if (!std::ranges::includes(lease->terms.labels, wanted.labels)) continue;
    protocol::Actor actor;
    lease->apply_defaults(actor);
    const auto reading = lease->slot != 0 ? services.pool.leased(lease->slot).reading : machine::Meter::Reading();
    sandboxes.emplace_back(Map{{"sandbox", lease->id},
                               {"template", lease->settings->name},
                               {"state", lease->paused ? "paused" : "running"},
                               {"on_disk", lease->slot == 0},
                               {"checkpoint", text_or_nil(lease->parent)},
                               {"isolation", lease->isolation},
                               {"detached", lease->terms.detached},
                               {"labels", protocol::to_value(lease->terms.labels)},
                               {"network", protocol::to_value(lease->network())},
                               {"user", actor.user.value_or("")},
                               {"cwd", text_or_nil(actor.cwd.value_or(""))},
                               {"vcpus", known(lease->size.vcpus)},
                               {"memory", known(lease->size.memory)},
                               {"disk", known(lease->size.disk)},
                               {"age_ms", protocol::to_value(elapsed(lease->began, now))},
                               {"ttl_ms", protocol::to_value(elapsed(now, lease->expires))},
                               {"cpu_ms", in_ms(reading.usage.cpu)},
                               {"cpu_percent", static_cast<uint64_t>(reading.cores * 100)},
                               {"memory_bytes", reading.usage.memory},
                               {"host_pid", lease->slot != 0 ? Value(lease->pid) : Value()}});
  }
  request.reply({{"sandboxes", std::move(sandboxes)}});
}

void stats(Request& request, Services& services) {
  request.parse<protocol::Empty>();
  protocol::Array pools;
  const std::vector<pool::Pool::Report> reports = services.pool.reports(request.owner());
  const templates::Template& weakest = *std::ranges::min(reports, {}, [](const auto& report) {
                                          return vmm::strength_of(report.source->isolation);
                                        }).source;
  for (const pool::Pool::Report& report : reports) pools.emplace_back(summarise(report));
  const auto usage = services.shelf.store().usage();
  const Map store{{"checkpoints", services.shelf.count(store::kCheckpoint)},
                  {"sandboxes", services.shelf.count(store::kSandbox)},
                  {"bytes", usage.bytes},
                  {"base_bytes", usage.base_bytes},
                  {"quota_bytes", services.config.checkpoints.quota},
                  {"memory_bytes", services.loader.shared_bytes()}};
  const machine::DiskSpace disk = services.pool.disk().look();
  Map lacks;
  for (const auto& [layer, why] : jail::Jail::of(services.config).missing_layers()) lacks.emplace_back(layer, why);
  request.reply({{"pools", std::move(pools)},
                 {"store", store},
                 {"backend", weakest.settings->backend},
                 {"isolation", weakest.isolation},
                 {"missing_layers", std::move(lacks)},
                 {"draining", services.draining || services.stopping},
                 {"disk_full", disk.full},
                 {"disk_free_bytes", disk.free_bytes},
                 {"event_loop", std::string(io::engine())},
                 {"batching", services.config.batching},
                 {"connections", services.connections},
                 {"reloads", services.reloads},
                 {"reload_failure", text_or_nil(services.reload_failure)},
                 {"memory_budget_bytes", services.pool.memory_budget()},
                 {"memory_free_bytes", services.pool.free_memory()},
                 {"daemon_cpu_ms", in_ms(io::usage_of(getpid()).cpu)},
                 {"machines_cpu_ms", in_ms(machines_cpu(services.pool.sources()))},
                 {"daemon_memory_bytes", io::usage_of(getpid()).memory},
                 {"uptime_ms", protocol::to_value(elapsed(services.began))}});
}

}  // namespace sandpool::server
