// How soon a caller has a sandbox and an answer, beside other ways to run the same command.
#include <array>
#include <cstdio>

#include "bench/peers.h"
#include "pool/state.h"

namespace sandpool::bench {
namespace {

/// A peer that cannot run here costs only its own line.
class Rival {
 public:
  Rival(std::string name, std::function<double()> measure) : name_(std::move(name)), measure_(std::move(measure)) {}

  void run() {
    try {
      if (problem_.empty()) times_.push_back(measure_());
    } catch (const Failure& failure) {
      problem_ = failure.what();
    }
  }

  void show() const {
    if (problem_.empty()) return Report::figure(name_, times_.median(), "ms");
    std::puts(cat(name_, ": not measured: ", printable(problem_)).c_str());
  }

  double percentile(size_t percent) const {
    require(problem_.empty(), "the ratio to " + name_);
    return times_.percentile(percent);
  }
  double median() const { return percentile(50); }

 private:
  std::string name_;
  std::function<double()> measure_;
  Samples times_;
  std::string problem_;
};

/// It starts a little after a hit, and may be over a little later.
void await_refill(Client& client) {
  const TimePoint start = Clock::now();
  for (rest(pool::PoolState::kRefillDelay); client.call("stats")["pools"].items().at(0)["starting"].number() == 0;
       rest(Millis(1)))
    require(elapsed(start) < Millis(2000), "no refill was running");
}

/// The guest's own time to start /bin/echo and read its output, with no daemon, channel or agent on the way.
/// It rests first, as a warm sandbox has: that alone doubles the time, because the host's caches go cold.
double floor_in_guest(Client& client, const std::string& sandbox) {
  protocol::Exec command;
  command.argv = {"python3", "-c", R"(
import os, time
times = []
for _ in range(3):
    output, end = os.pipe()
    time.sleep(0.3)
    start = time.perf_counter()
    os.posix_spawn("/bin/echo", ["echo", "hello"], {}, file_actions=[(os.POSIX_SPAWN_DUP2, end, 1)])
    assert os.read(output, 9) == b"hello\n"
    times.append(time.perf_counter() - start)
    os.wait()
print(sorted(times)[1] * 1000))"};
  const protocol::ExecResult result = client.exec(sandbox, command);
  require(result.exit_code == 0, result.err.data);
  return std::stod(result.out.data);
}

}  // namespace

void warm_acquire(Report& report) {
  constexpr int kRounds = 25;
  constexpr int kPerRound = 8;
  const Daemon daemon("", {"--warm", cat(kPerRound + 2)});
  Client client = daemon.connect();
  std::vector<std::string> held;
  // The first calls after a rest pay for waking the cores. Neither side is charged for that.
  const auto measure = [&](Samples& pings, Samples& acquires) {
    for (int i = 0; i < 20; ++i) client.call("ping");
    TimePoint start = Clock::now();
    client.call("ping");
    pings.push_back(milliseconds_since(start) * 1000);
    start = Clock::now();
    const protocol::Value box = client.call("acquire");
    acquires.push_back(milliseconds_since(start) * 1000);
    require(box["warm"].flag(), "a full pool missed");
    held.push_back(box["sandbox"].text());
  };
  Samples idle_pings;
  Samples idle_acquires;
  Samples pings;
  Samples acquires;
  for (int round = 0; round < kRounds; ++round) {
    settle(daemon);
    measure(idle_pings, idle_acquires);
    for (int i = 0; i < kPerRound; ++i) {
      await_refill(client);
      measure(pings, acquires);
    }
    for (const std::string& box : std::exchange(held, {})) client.release(box);
  }
  Report::figure("idle: ping", idle_pings.median(), "us");
  Report::figure("idle: warm acquire", idle_acquires.median(), "us");
  report.at_most("  over ping", idle_acquires.median() / idle_pings.median(), "times", 3);
  Report::figure("while refill runs: ping", pings.median(), "us");
  Report::figure("while refill runs: warm acquire", acquires.median(), "us");
  report.at_most("  over ping", acquires.median() / pings.median(), "times", 2);
  Report::figure("while refill runs: warm acquire, p99", acquires.percentile(99), "us");
  report.at_most("  over the idle ping", acquires.percentile(99) / idle_pings.median(), "times", 20);
}

void warm_echo(Report& report) {
  const Daemon daemon("", {"--warm", "3"});
  Client client = daemon.connect();
  Containers peers;
  std::array rivals{Rival("runsc run", [&] { return peers.runsc_run(kEcho); }),
                    Rival("runsc restore", [&] { return peers.runsc_restore(); }),
                    Rival("bubblewrap", [&] { return peers.bubblewrap(kEcho); })};
  const std::string veteran = client.acquire().sandbox;
  for (int i = 0; i < 100; ++i) time_to_output(client, veteran, kEcho);
  Samples quiet;
  Samples refilling;
  Samples long_used;
  Samples floors;
  Samples trips;
  for (int round = 0; round < 21; ++round) {
    settle(daemon, 1);
    for (Rival& rival : rivals) {
      rival.run();
      rest(Millis(100));
    }
    long_used.push_back(time_to_output(client, veteran, kEcho));
    floors.push_back(floor_in_guest(client, veteran));
    rest(Millis(300));
    const TimePoint asked = Clock::now();
    client.call("processes", {{"sandbox", veteran}});
    trips.push_back(milliseconds_since(asked));
    rest(Millis(100));
    quiet.push_back(acquire_and_run(client, true, kEcho));
    await_refill(client);
    refilling.push_back(acquire_and_run(client, true, kEcho));
  }
  for (const Rival& rival : rivals) rival.show();
  Report::figure("/bin/echo started from inside a guest", floors.median(), "ms");
  Report::figure("a round trip to its agent, after a rest", trips.median(), "ms");
  Report::figure("exec of /bin/echo in a long-used sandbox", long_used.median(), "ms");
  Report::figure("warm acquire to its output, while refill runs", refilling.median(), "ms");
  report.at_most("  over that exec", refilling.median() / long_used.median(), "times", 1.5);
  Report::figure("warm acquire to its output", quiet.median(), "ms");
  report.at_least("  faster than runsc run by", rivals[0].median() / quiet.median(), "times", 15);
  Report::figure("  the guest's own time and the round trip alone allow",
                 rivals[0].median() / (floors.median() + trips.median()), "times");
}

void empty_pool(Report& report) {
  const Daemon daemon("", {"--warm", "0"});
  const Daemon bare("templates.default.spare = 0", {"--warm", "0"});
  Client client = daemon.connect();
  Client bare_client = bare.connect();
  Machines peers;
  Rival cold("cold boot", [&] { return peers.cold_boot(); });
  Rival plain("plain QEMU restore", [&] { return peers.plain_restore(); });
  Samples ours;
  Samples without_spare;
  for (int round = 0; round < 7; ++round) {
    for (int i = 0; i < 3; ++i) {
      settle(bare);
      ours.push_back(acquire_and_run(client, false, kEcho));
      settle(daemon);
      without_spare.push_back(acquire_and_run(bare_client, false, kEcho));
    }
    settle(bare);
    cold.run();
    plain.run();
  }
  cold.show();
  plain.show();
  Report::figure("empty pool to the output of /bin/echo, with no spare VMM", without_spare.median(), "ms");
  Report::figure("empty pool to the output of /bin/echo", ours.median(), "ms");
  report.at_least("  faster than a cold boot by", cold.median() / ours.median(), "times", 100);
}

void ready_interpreter(Report& report) {
  const Daemon daemon("templates.default.python = ''", {"--warm", "2"});
  Client client = daemon.connect();
  Containers peers;
  Rival ours("warm acquire to the result of run_code's print(1)", [&] {
    protocol::RunCodeRequest request;
    request.code = "print(1)";
    const TimePoint start = Clock::now();
    const protocol::Acquired box = client.acquire();
    const protocol::CodeResult result = client.run_code(box.sandbox, request);
    const double taken = milliseconds_since(start);
    require(box.warm && !result.fresh && result.out.data == "1\n", "a ready interpreter's answer");
    client.release(box.sandbox);
    return taken;
  });
  Rival runsc("runsc run of Python", [&] { return peers.runsc_run({{"/usr/bin/python3", "-c", "print(1)"}, "1"}); });
  for (int round = 0; round < 21; ++round) {
    for (Rival* rival : {&ours, &runsc}) {
      settle(daemon);
      rival->run();
    }
  }
  ours.show();
  runsc.show();
  Report::figure("private memory with a ready interpreter", private_mib_each(daemon).percentile(100), "MiB");
  report.at_least("  faster than runsc run by", runsc.median() / ours.median(), "times", 20);
}

void python(Report& report) {
  const Job start{{"/usr/bin/python3", "-c", "print(1)"}, "1"};
  const Job compute{{"/usr/bin/python3", "-c", "print(sum(i * i % 7 for i in range(7000000)))"}, "14000000"};
  const Daemon plain("", {"--warm", "2"});
  const Daemon primed(R"toml(templates.default.prime = ['/bin/echo', '/usr/bin/python3 -c "print(1)"'])toml",
                      {"--warm", "2"});
  Client plain_client = plain.connect();
  Client primed_client = primed.connect();
  settle(primed);
  const double primed_size = private_mib_each(primed).percentile(100);
  const std::string leased = primed_client.acquire().sandbox;
  Containers peers;
  std::array rivals{
      Rival("Python's start: warm acquire", [&] { return acquire_and_run(plain_client, true, start); }),
      Rival("Python's start: warm acquire, primed for it", [&] { return acquire_and_run(primed_client, true, start); }),
      Rival("Python's start: runsc run", [&] { return peers.runsc_run(start); }),
      Rival("Python's start: bubblewrap", [&] { return peers.bubblewrap(start); }),
      Rival("CPU-bound Python: a leased sandbox", [&] { return time_to_output(primed_client, leased, compute); }),
      Rival("CPU-bound Python: runsc run", [&] { return peers.runsc_run(compute); }),
      Rival("CPU-bound Python: bubblewrap", [&] { return peers.bubblewrap(compute); })};
  Report::figure("private memory, primed for Python", primed_size, "MiB");
  const bool native = backend_measured()->isolation() != "emulated";
  for (int round = 0; round < (native ? 21 : 5); ++round) {
    for (Rival& rival : rivals) {
      settle(plain);
      settle(primed, 1);
      rival.run();
    }
  }
  for (const Rival& rival : rivals) rival.show();
  if (!native) return;
  report.at_least("Python's start: faster than runsc run by", rivals[2].median() / rivals[0].median(), "times", 3);
  // A shared core has spells at half its speed, which the fastest run of each side leaves out.
  Report::figure("CPU-bound Python: over bubblewrap, medians", rivals[4].median() / rivals[6].median(), "times");
  report.at_most("CPU-bound Python: over bubblewrap, fastest runs", rivals[4].percentile(1) / rivals[6].percentile(1),
                 "times", 1.15);
}

}  // namespace sandpool::bench
