// Many sandboxes, many connections, and more callers than the host can serve.
#include <future>

#include "bench/bench.h"
#include "bench/load/load.h"
#include "io/process.h"

namespace sandpool::bench {
namespace {

constexpr uint64_t kPooled = 8;

/// The mean share of a core, in percent, of each group over the same quiet time.
std::vector<double> idle_shares(const std::vector<std::vector<pid_t>>& groups) {
  const auto cpu_each = [](const std::vector<pid_t>& group) {
    std::chrono::duration<double, std::milli> total{0};
    for (const pid_t machine : group) {
      for (const pid_t pid : io::family_of(machine)) total += io::usage_of(pid).cpu;
    }
    return total.count() / static_cast<double>(group.size());
  };
  std::vector<double> shares;
  shares.reserve(groups.size());
  for (const auto& group : groups) shares.push_back(cpu_each(group));
  const TimePoint start = Clock::now();
  rest(Millis(20'000));
  for (size_t i = 0; i < groups.size(); ++i)
    shares[i] = (cpu_each(groups[i]) - shares[i]) / milliseconds_since(start) * 100;
  return shares;
}

double in_ms(load::Nanos time) { return std::chrono::duration<double, std::milli>(time).count(); }

}  // namespace

double private_mib(pid_t pid) {
  const std::string figures = read_text(cat("/proc/", pid, "/smaps_rollup"));
  double kib = 0;
  for (const std::string_view line : split(figures, '\n')) {
    if (line.starts_with("Private_")) kib += std::stod(std::string(line.substr(line.find(':') + 1)));
  }
  return kib / 1024;
}

Samples private_mib_each(const Daemon& daemon) {
  const std::vector<pid_t> machines = daemon.machines();
  Samples sizes;
  for (const pid_t pid : machines) {
    sizes.push_back(io::family_of(pid).size() == 1
                        ? private_mib(pid)
                        : static_cast<double>(daemon.count("memory_bytes")) / kMiB / machines.size());
  }
  return sizes;
}

void many_sandboxes(Report& report) {
  const Daemon daemon("limits.memory = '2T'\ntemplates.default.spare = 0", {"--warm", cat(kPooled), "--max", "1020"});
  Client client = daemon.connect();
  std::vector<std::string> held;
  const auto measure = [&](uint64_t live, int rounds, Samples& acquires, Samples& execs) {
    while (held.size() + kPooled < live) {
      if (held.size() % kPooled == 0) settle(daemon, held.size());
      held.push_back(client.acquire().sandbox);
    }
    for (; held.size() + kPooled > live; held.pop_back()) client.release(held.back());
    for (int round = 0; round < rounds; ++round) {
      settle(daemon, held.size());
      for (int i = 0; i < 20; ++i) client.call("ping");
      const TimePoint start = Clock::now();
      const std::string box = client.acquire().sandbox;
      acquires.push_back(milliseconds_since(start) * 1000);
      execs.push_back(time_to_output(client, box, kEcho));
      client.release(box);
    }
    settle(daemon, held.size());
  };
  std::array<Samples, 2> acquires;
  std::array<Samples, 2> execs;
  // The few are measured before and after the many, so that a drift in the host's speed falls on both sides.
  measure(20, 20, acquires[0], execs[0]);
  measure(1000, 40, acquires[1], execs[1]);

  std::vector<pid_t> pooled = daemon.machines();
  const Samples sizes = private_mib_each(daemon);
  std::vector<pid_t> leased;
  const protocol::Value listed = client.call("list");
  std::erase_if(pooled, [&](pid_t machine) {
    const std::vector<pid_t> family = io::family_of(machine);
    const bool out = std::ranges::any_of(listed["sandboxes"].items(), [&](const protocol::Value& one) {
      return std::ranges::count(family, static_cast<pid_t>(one["host_pid"].number())) > 0;
    });
    if (out) leased.push_back(machine);
    return out;
  });
  const std::vector<double> shares = idle_shares({pooled, leased});
  measure(20, 20, acquires[0], execs[0]);

  Report::figure("20 live: acquire", acquires[0].median(), "us");
  Report::figure("1,000 live: acquire", acquires[1].median(), "us");
  report.at_most("  over 20 live", acquires[1].median() / acquires[0].median(), "times", 1.2);
  Report::figure("20 live: exec", execs[0].median(), "ms");
  Report::figure("1,000 live: exec", execs[1].median(), "ms");
  report.at_most("  over 20 live", execs[1].median() / execs[0].median(), "times", 1.2);
  report.at_most("private memory of each", sizes.median(), "MiB", 5);
  report.at_most("idle share of a core, pooled", shares[0], "%", 0.2);
  report.at_most("idle share of a core, leased", shares[1], "%", 0.7);
}

void many_connections(Report& report) {
  const Daemon daemon("");
  settle(daemon);
  const auto start = [](const load::Plan& plan) {
    return std::async(std::launch::async, [plan] { return load::summarise(load::run_load(plan)); });
  };
  auto pings = start({.socket = daemon.socket(),
                      .scenario = load::Scenario::ping,
                      .mode = load::Mode::poisson,
                      .rate = 1000,
                      .connections = 1000,
                      .duration = Millis(15'000)});
  auto transfers = start({.socket = daemon.socket(),
                          .scenario = load::Scenario::bulk,
                          .connections = 1,
                          .duration = Millis(15'000),
                          .size = 256 * kMiB});
  auto runs = start({.socket = daemon.socket(),
                     .scenario = load::Scenario::run,
                     .mode = load::Mode::poisson,
                     .rate = 1,
                     .duration = Millis(15'000)});
  double errors = 0;
  const auto collect = [&](std::future<load::Summary>& future) {
    const load::Summary summary = future.get();
    errors += static_cast<double>(summary.failed + summary.unsent);
    return summary;
  };
  const load::Summary pinged = collect(pings);
  Report::figure("1,000 connections: ping", in_ms(pinged.latency.p50), "ms");
  Report::figure("1,000 connections: ping, p99", in_ms(pinged.latency.p99), "ms");
  Report::figure("one-shot runs meanwhile", in_ms(collect(runs).latency.p50), "ms");
  Report::figure("bulk transfers meanwhile", collect(transfers).bytes_per_second / kMiB, "MiB/s");
  report.at_most("errors", errors, "", 0);
  report.at_most("the daemon's peak memory", static_cast<double>(daemon.peak_memory()) / kMiB, "MiB", 100);
}

void overload(Report& report) {
  const Daemon daemon("limits.queue = 32");
  settle(daemon);
  load::Plan plan{.socket = daemon.socket(), .duration = Millis(15'000), .wait = Millis(2000)};
  const double capacity = load::summarise(load::run_load(plan)).throughput;
  Report::figure("one-shot runs, closed loop", capacity, "/s");
  plan.mode = load::Mode::poisson;
  plan.connections = 128;
  for (const int times : {2, 10}) {
    plan.rate = capacity * times;
    const load::Outcome outcome = load::run_load(plan);
    const load::Summary summary = load::summarise(outcome);
    for (const load::ErrorCount& error : outcome.errors)
      require(error.code == "timeout" || error.code == "overloaded", error.example);
    Report::figure(cat(times, " times as many offered: served"), summary.throughput, "/s");
    report.at_least("  of the closed loop's", summary.throughput / capacity, "times", 0.8);
    Report::figure("  the slowest refusal, with a wait of 2 s", in_ms(summary.failure_latency.max), "ms");
  }
}

}  // namespace sandpool::bench
