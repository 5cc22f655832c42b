// Callers who outrun the refill, beside as many who start a fresh runsc sandbox each time.
#include <future>

#include "bench/peers.h"
#include "io/process.h"

namespace sandpool::bench {
namespace {

constexpr int kCallers = 4;
constexpr int kRounds = 3;
constexpr Millis kRound{4000};
/// Before each round, so that the warm reserve does not count.
constexpr Millis kLeadIn{1000};

using Work = std::function<void(int caller)>;

struct Count {
  double done = 0;
  double seconds = 0;

  double rate() const { return done / seconds; }
};

void keep_busy(const Work& work, Millis time, Count& count) {
  const TimePoint start = Clock::now();
  std::vector<std::future<int>> callers(kCallers);
  for (int caller = 0; caller < kCallers; ++caller) {
    callers[caller] = std::async(std::launch::async, [&, caller] {
      int done = 0;
      for (; elapsed(start) < time; ++done) work(caller);
      return done;
    });
  }
  for (auto& caller : callers) count.done += caller.get();
  count.seconds += milliseconds_since(start) / 1000;
}

class Contest {
 public:
  Contest() {
    while (clients_.size() < kCallers) clients_.push_back(daemon_.connect());
  }

  Work run(const Job& job) {
    return [this, job](int caller) {
      const protocol::Value result = clients_[caller].call("run", {{"argv", protocol::to_value(job.argv)}});
      require(result["stdout"].text() == job.line + "\n", "a sandbox gave the wrong answer");
    };
  }

  Work run_code() {
    return [this](int caller) {
      Client& client = clients_[caller];
      protocol::RunCodeRequest request;
      request.code = "print(1)";
      const std::string box = client.acquire().sandbox;
      require(client.run_code(box, request).out.data == "1\n", "an interpreter gave the wrong answer");
      client.release(box);
    };
  }

  /// Returns how many times as many sandpool does.
  double hold(std::string_view title, const Work& work, const Job& for_runsc) {
    Count ours;
    Count theirs;
    double daemon_ms = 0;
    double machines_ms = 0;
    for (int round = 0; round < kRounds; ++round) {
      Count ignored;
      keep_busy(work, kLeadIn, ignored);
      const protocol::Value before = clients_[0].call("stats");
      keep_busy(work, kRound, ours);
      const protocol::Value after = clients_[0].call("stats");
      daemon_ms += static_cast<double>(after["daemon_cpu_ms"].number() - before["daemon_cpu_ms"].number());
      machines_ms += static_cast<double>(after["machines_cpu_ms"].number() - before["machines_cpu_ms"].number());
      settle(daemon_);
      peers_.write_bundle(for_runsc.argv);
      keep_busy([&](int /*caller*/) { peers_.run_bundle(for_runsc); }, kRound, theirs);
    }
    Report::figure(cat(title, ": runsc"), theirs.rate(), "/s");
    Report::figure(cat(title, ": sandpool"), ours.rate(), "/s");
    Report::figure("  CPU for each: the daemon", daemon_ms_ = daemon_ms / ours.done, "ms");
    Report::figure("  CPU for each: its VMM and jail", machines_ms / ours.done, "ms");
    return ours.rate() / theirs.rate();
  }

  double daemon_ms() const { return daemon_ms_; }
  const Daemon& daemon() const { return daemon_; }

 private:
  Daemon daemon_{""};
  Containers peers_;
  std::vector<Client> clients_;
  double daemon_ms_ = 0;
};

/// A spare has been forked and jailed, and has done nothing else. The fork itself is the server's time.
double jail_ms() {
  constexpr int kSpares = 32;
  const Daemon daemon(cat("templates.default = {warm = 0, max = 64, spare = ", kSpares, "}"));
  Client client = daemon.connect();
  settle(daemon);
  const auto server =
      static_cast<pid_t>(client.call("stats")["pools"].items().at(0)["fork_server"]["host_pid"].number());
  std::chrono::duration<double, std::milli> total = -io::usage_of(server).cpu;
  for (int i = 0; i < kSpares; ++i) client.release(client.acquire().sandbox);
  settle(daemon);
  total += io::usage_of(server).cpu;
  for (const pid_t spare : daemon.machines()) total += io::usage_of(spare).cpu;
  return total.count() / kSpares;
}

}  // namespace

void sustained(Report& report) {
  const Job python{{"/usr/bin/python3", "-c", "print(1)"}, "1"};
  const Job unprimed{{"/usr/bin/expr", "6", "*", "7"}, "42"};
  const bool emulated = backend_measured()->isolation() == "emulated";
  Contest contest;
  settle(contest.daemon());
  constexpr const char* kRatio = "  over runsc";
  report.at_least(kRatio, contest.hold("/bin/echo", contest.run(kEcho), kEcho), "times", emulated ? 4 : 1);
  if (emulated) {
    const double jail = jail_ms();
    Report::figure("  CPU for each: the fork and the jail", jail, "ms");
    report.at_most("  CPU for each: the daemon, the fork and the jail", contest.daemon_ms() + jail, "ms", 5);
  }
  Report::figure(kRatio, contest.hold("expr, which priming never ran", contest.run(unprimed), unprimed), "times");
  report.at_least(kRatio, contest.hold("python3 -c", contest.run(python), python), "times", 1);
  report.at_least(kRatio, contest.hold("acquire, run_code, release", contest.run_code(), python), "times",
                  emulated ? 4 : 1);
}

}  // namespace sandpool::bench
