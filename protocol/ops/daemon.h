// The ops on the daemon as a whole.
#pragma once

#include "protocol/op.h"

namespace sandpool::protocol {

struct Drain {
  bool undo = false;
  void fields(auto& v) { v.optional("undo", undo); }
};

struct Drained {
  uint64_t sandboxes = 0;
  void fields(auto& v) { v.required("sandboxes", sandboxes); }
};

/// In microseconds.
struct Times {
  uint64_t count = 0;
  uint64_t sum = 0;
  std::optional<uint64_t> p50;
  std::optional<uint64_t> p90;
  std::optional<uint64_t> p99;
  std::optional<uint64_t> max;
  void fields(auto& v) {
    v.required("count", count);
    v.required("sum", sum);
    v.nullable("p50", p50);
    v.nullable("p90", p90);
    v.nullable("p99", p99);
    v.nullable("max", max);
  }
};

struct ForkServerStats {
  bool in_use = false;
  std::optional<std::string> why_not;
  bool failed = false;
  std::optional<uint64_t> host_pid;
  uint64_t sandboxes = 0;
  uint64_t servers = 0;
  void fields(auto& v) {
    v.required("in_use", in_use);
    v.nullable("why_not", why_not);
    v.required("failed", failed);
    v.nullable("host_pid", host_pid);
    v.required("sandboxes", sandboxes);
    v.required("servers", servers);
  }
};

struct PoolStats {
  std::string template_name;
  std::string backend;
  std::string isolation;
  std::optional<bool> shares_memory;
  std::optional<ForkServerStats> fork_server;
  std::optional<Strings> missing_layers;
  std::string kind;
  bool promoted = false;
  bool update_failed = false;
  std::string state;
  std::optional<std::string> blocked;
  std::optional<std::string> step;
  uint64_t warm = 0;
  uint64_t starting = 0;
  uint64_t leased = 0;
  uint64_t stopping = 0;
  uint64_t spare = 0;
  uint64_t waiting = 0;
  uint64_t hits = 0;
  uint64_t misses = 0;
  uint64_t warm_target = 0;
  uint64_t warm_min = 0;
  uint64_t warm_max = 0;
  uint64_t max = 0;
  std::optional<Millis> refill;
  Times acquire;
  Times restore;
  Times exec;
  uint64_t memory_bytes = 0;
  uint64_t frames = 0;
  uint64_t writes = 0;
  uint64_t lane_bytes = 0;
  uint64_t failures = 0;
  std::optional<std::string> last_failure;
  std::optional<std::string> image;
  std::optional<std::string> snapshot;
  void fields(auto& v) {
    v.required("template", template_name);
    v.required("backend", backend);
    v.required("isolation", isolation);
    v.nullable("shares_memory", shares_memory);
    v.nullable("image", image);
    v.nullable("snapshot", snapshot);
    v.nullable("fork_server", fork_server);
    v.nullable("missing_layers", missing_layers);
    v.required("kind", kind);
    v.required("promoted", promoted);
    v.required("update_failed", update_failed);
    v.required("state", state);
    v.nullable("blocked", blocked);
    v.nullable("step", step);
    v.required("warm", warm);
    v.required("starting", starting);
    v.required("leased", leased);
    v.required("stopping", stopping);
    v.required("spare", spare);
    v.required("waiting", waiting);
    v.required("hits", hits);
    v.required("misses", misses);
    v.required("warm_target", warm_target);
    v.required("warm_min", warm_min);
    v.required("warm_max", warm_max);
    v.required("max", max);
    v.nullable("refill_ms", refill);
    v.required("acquire_us", acquire);
    v.required("restore_us", restore);
    v.required("exec_us", exec);
    v.required("memory_bytes", memory_bytes);
    v.required("frames", frames);
    v.required("writes", writes);
    v.required("lane_bytes", lane_bytes);
    v.required("failures", failures);
    v.nullable("last_failure", last_failure);
  }
};

struct StoreStats {
  uint64_t checkpoints = 0;
  uint64_t sandboxes = 0;
  uint64_t bytes = 0;
  uint64_t base_bytes = 0;
  uint64_t quota_bytes = 0;
  uint64_t memory_bytes = 0;
  void fields(auto& v) {
    v.required("checkpoints", checkpoints);
    v.required("sandboxes", sandboxes);
    v.required("bytes", bytes);
    v.required("base_bytes", base_bytes);
    v.required("quota_bytes", quota_bytes);
    v.required("memory_bytes", memory_bytes);
  }
};

/// Of the requests that have ended.
struct OpStats {
  std::string op;
  uint64_t count = 0;
  uint64_t failed = 0;
  uint64_t sum_us = 0;
  void fields(auto& v) {
    v.required("op", op);
    v.required("count", count);
    v.required("failed", failed);
    v.required("sum_us", sum_us);
  }
};

struct Stats {
  std::vector<PoolStats> pools;
  StoreStats store;
  std::string backend;
  std::string isolation;
  StringMap missing_layers;
  bool draining = false;
  bool disk_full = false;
  uint64_t disk_free_bytes = 0;
  std::string event_loop;
  bool batching = false;
  uint64_t connections = 0;
  uint64_t reloads = 0;
  std::optional<std::string> reload_failure;
  uint64_t memory_budget_bytes = 0;
  uint64_t memory_free_bytes = 0;
  Millis daemon_cpu{};
  Millis machines_cpu{};
  uint64_t daemon_memory_bytes = 0;
  Millis uptime{};
  std::optional<uint64_t> supervisor_pid;
  uint64_t network_sent_bytes = 0;
  uint64_t network_received_bytes = 0;
  std::vector<OpStats> requests;
  void fields(auto& v) {
    v.required("pools", pools);
    v.required("store", store);
    v.required("backend", backend);
    v.required("isolation", isolation);
    v.required("missing_layers", missing_layers);
    v.required("draining", draining);
    v.required("disk_full", disk_full);
    v.required("disk_free_bytes", disk_free_bytes);
    v.required("event_loop", event_loop);
    v.required("batching", batching);
    v.required("connections", connections);
    v.required("reloads", reloads);
    v.nullable("reload_failure", reload_failure);
    v.required("memory_budget_bytes", memory_budget_bytes);
    v.required("memory_free_bytes", memory_free_bytes);
    v.required("daemon_cpu_ms", daemon_cpu);
    v.required("machines_cpu_ms", machines_cpu);
    v.required("daemon_memory_bytes", daemon_memory_bytes);
    v.required("uptime_ms", uptime);
    v.nullable("supervisor_pid", supervisor_pid);
    v.optional("network_sent_bytes", network_sent_bytes);
    v.optional("network_received_bytes", network_received_bytes);
    v.required("requests", requests);
  }
};

// clang-format off
using DaemonOps = OpTable<
    Op<"stats", Empty, Stats, kAlwaysTaken | kRoutine>,
    Op<"drain", Drain, Drained, kAlwaysTaken | kOperatorOnly>,
    Op<"upgrade", Empty, Empty, kCancellable | kOperatorOnly | kNotInSdk>,
    Op<"shutdown", Empty, Empty, kAlwaysTaken | kOperatorOnly | kNotInSdk>>;
// clang-format on

}  // namespace sandpool::protocol
