// sandpool-bench: the headline figures, with both sides of each ratio measured in turn in one run.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <thread>

#include "bench/peers.h"
#include "core/text.h"

namespace sandpool::bench {
namespace {

using testing::Daemon;

constexpr int kAcquireRounds = 100;
constexpr int kEchoRounds = 21;
constexpr int kColdRounds = 7;
constexpr int kMissesPerBoot = 3;
constexpr int kIdleSandboxes = 4;
constexpr auto kIdleTime = std::chrono::seconds(20);

double median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return samples.at(samples.size() / 2);
}

void settle(const Daemon& daemon) {
  if (!daemon.settle()) throw Failure(Code::timeout, "the pool does not fill: " + daemon.log());
  std::this_thread::sleep_for(Millis(50));
}

class Report {
 public:
  static void figure(const char* what, double value, const char* unit) {
    std::printf("%-52s %10.3f %s\n", what, value, unit);
    std::fflush(stdout);
  }
  void at_most(const char* what, double value, const char* unit, double limit) {
    verdict(what, value, unit, "at most", limit, value <= limit);
  }
  void at_least(const char* what, double value, const char* unit, double limit) {
    verdict(what, value, unit, "at least", limit, value >= limit);
  }
  bool all_met() const { return all_met_; }

 private:
  void verdict(const char* what, double value, const char* unit, const char* bound, double limit, bool met) {
    std::printf("%-52s %10.3f %-5s  target: %s %g, %s\n", what, value, unit, bound, limit, met ? "met" : "MISSED");
    std::fflush(stdout);
    all_met_ = all_met_ && met;
  }

  bool all_met_ = true;
};

/// An `acquire`, then an `exec`, up to the output. It checks both the answer and where the sandbox came from.
double acquire_and_run(Client& client, bool warm, const protocol::Strings& argv, std::string_view expected) {
  protocol::Exec command;
  command.argv = argv;
  std::string output;
  double taken = 0;
  const TimePoint start = Clock::now();
  const protocol::Acquired box = client.acquire();
  client.exec(box.sandbox, command, [&](std::string_view /*stream*/, std::string_view data) {
    output += data;
    taken = milliseconds_since(start);
  });
  if (output != expected || box.warm != warm)
    throw Failure(Code::internal, "a sandbox gave the wrong answer " + quote(output));
  client.release(box.sandbox);
  return taken;
}

double acquire_and_echo(Client& client, bool warm) {
  return acquire_and_run(client, warm, {"/bin/echo", "hello"}, "hello\n");
}

void warm_acquire(Report& report) {
  const Daemon daemon("");
  Client client = daemon.connect();
  std::vector<double> pings;
  std::vector<double> acquires;
  for (int round = 0; round < kAcquireRounds; ++round) {
    settle(daemon);
    // The first calls after a rest pay for waking the cores. Neither side is charged for that.
    for (int i = 0; i < 20; ++i) client.call("ping");
    TimePoint start = Clock::now();
    client.call("ping");
    pings.push_back(milliseconds_since(start) * 1000);
    start = Clock::now();
    const protocol::Acquired box = client.acquire();
    acquires.push_back(milliseconds_since(start) * 1000);
    if (!box.warm) throw Failure(Code::internal, "a full pool missed");
    client.release(box.sandbox);
  }
  Report::figure("ping", median(pings), "us");
  Report::figure("warm acquire", median(acquires), "us");
  report.at_most("  over ping", median(acquires) / median(pings), "times", 3);
}

void warm_echo(Report& report) {
  const Daemon daemon("");
  Client client = daemon.connect();
  Peers peers;
  std::vector<double> ours;
  std::vector<double> theirs;
  for (int round = 0; round < kEchoRounds; ++round) {
    settle(daemon);
    theirs.push_back(peers.runsc_run());
    settle(daemon);
    ours.push_back(acquire_and_echo(client, true));
  }
  Report::figure("runsc run to the output of /bin/echo", median(theirs), "ms");
  Report::figure("warm acquire to the output of /bin/echo", median(ours), "ms");
  report.at_least("  faster by", median(theirs) / median(ours), "times", 10);
}

void empty_pool(Report& report) {
  const Daemon daemon("", {"--warm", "0"});
  Client client = daemon.connect();
  Peers peers;
  std::vector<double> ours;
  std::vector<double> theirs;
  for (int round = 0; round < kColdRounds; ++round) {
    for (int i = 0; i < kMissesPerBoot; ++i) {
      settle(daemon);
      ours.push_back(acquire_and_echo(client, false));
    }
    settle(daemon);
    theirs.push_back(peers.cold_boot());
  }
  Report::figure("cold boot to the output of /bin/echo", median(theirs), "ms");
  Report::figure("empty pool to the output of /bin/echo", median(ours), "ms");
  report.at_least("  faster by", median(theirs) / median(ours), "times", 10);
}

double private_mib(pid_t pid) {
  const std::string figures = read_text(cat("/proc/", pid, "/smaps_rollup"));
  double kib = 0;
  for (const std::string_view line : split(figures, '\n')) {
    if (line.starts_with("Private_")) kib += std::stod(std::string(line.substr(line.find(':') + 1)));
  }
  return kib / 1024;
}

double cpu_seconds(pid_t pid) {
  clockid_t clock = 0;
  timespec used{};
  if (clock_getcpuclockid(pid, &clock) != 0 || clock_gettime(clock, &used) != 0)
    throw Failure(Code::internal, "a machine has gone");
  return static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) / 1e9;
}

double median_private_mib(const Daemon& daemon) {
  std::vector<double> sizes;
  for (const pid_t pid : daemon.machines()) sizes.push_back(private_mib(pid));
  return median(sizes);
}

void idle(Report& report) {
  const Daemon daemon("", {"--warm", cat(kIdleSandboxes)});
  settle(daemon);
  const auto total_cpu = [&] {
    double total = 0;
    for (const pid_t pid : daemon.machines()) total += cpu_seconds(pid);
    return total;
  };
  const double before = total_cpu();
  const TimePoint start = Clock::now();
  std::this_thread::sleep_for(kIdleTime);
  const double share = (total_cpu() - before) * 1000 / milliseconds_since(start) / kIdleSandboxes;
  report.at_most("idle warm sandbox: private memory", median_private_mib(daemon), "MiB", 35);
  report.at_most("idle warm sandbox: share of a core", share * 100, "%", 1);
}

void python(Report& /*no target*/) {
  const auto measure = [](const char* config, const char* memory, const char* time) {
    const Daemon daemon(config, {"--warm", cat(kIdleSandboxes)});
    settle(daemon);
    if (memory != nullptr) Report::figure(memory, median_private_mib(daemon), "MiB");
    Client client = daemon.connect();
    std::vector<double> samples;
    for (int round = 0; round < kColdRounds; ++round) {
      settle(daemon);
      samples.push_back(acquire_and_run(client, true, {"python3", "-c", "print(1)"}, "1\n"));
    }
    Report::figure(time, median(samples), "ms");
  };
  measure("", nullptr, "warm acquire to Python's output");
  measure("templates.default.prime = ['/bin/echo', 'python3 -c \"print(1)\"']", "primed for Python: private memory",
          "primed for Python: warm acquire to its output");
}

}  // namespace
}  // namespace sandpool::bench

int main(int argc, char** argv) {
  using namespace sandpool::bench;
  const std::vector<std::pair<std::string_view, void (*)(Report&)>> all{
      {"acquire", warm_acquire}, {"echo", warm_echo}, {"miss", empty_pool}, {"idle", idle}, {"python", python}};
  const std::vector<std::string_view> chosen(argv + 1, argv + argc);
  for (const std::string_view name : chosen) {
    if (std::ranges::any_of(all, [&](const auto& known) { return known.first == name; })) continue;
    std::puts(
        "usage: sandpool-bench [acquire] [echo] [miss] [idle] [python]\nRuns all by default. Exits with 1 if a target "
        "is missed or cannot be measured.");
    return name == "--help" ? 0 : 2;
  }
  Report report;
  bool measured_all = true;
  for (const auto& [name, measure] : all) {
    try {
      if (chosen.empty() || std::ranges::count(chosen, name) > 0) measure(report);
    } catch (const std::exception& exception) {
      std::printf("%s: not measured: %s\n", name.data(), exception.what());
      measured_all = false;
    }
  }
  return report.all_met() && measured_all ? 0 : 1;
}
