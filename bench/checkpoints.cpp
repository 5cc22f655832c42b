// What it costs to save a sandbox, to go back, and to make copies.
#include <fcntl.h>
#include <unistd.h>

#include <deque>
#include <thread>

#include "bench/peers.h"

namespace sandpool::bench {
namespace {

constexpr double kChangedMiB = 4;
constexpr const char* kSmall = "templates.default.memory = '256MiB'\n";
/// Its sandboxes start as those from a checkpoint do.
const std::string kRestoring = cat(kSmall, "fork_server.enabled = false");
/// Noise, so that nothing of it can be compressed.
const Job kChange{{"/bin/sh", "-c", "head -c 4M /dev/urandom >$(mktemp); echo done"}, "done"};

Job script(const std::string& text) { return {{"/bin/sh", "-c", text + "; echo done"}, "done"}; }
double stored_mib(Client& client) {
  return static_cast<double>(client.call("stats")["store"]["bytes"].number()) / kMiB;
}
double pause_of(const protocol::CheckpointInfo& info) { return static_cast<double>(info.pause_us.value()) / 1000; }

struct Taken {
  Samples pause;
  Samples whole;
  Samples size;

  void add(Client& client, const std::string& sandbox) {
    time_to_output(client, sandbox, kChange);
    rest(Millis(300));
    const double before = stored_mib(client);
    const TimePoint start = Clock::now();
    pause.push_back(pause_of(client.checkpoint(sandbox)));
    whole.push_back(milliseconds_since(start));
    size.push_back(stored_mib(client) - before);
  }

  /// The first of a new clone, which holds all that the clone has changed since its template.
  void add_first(const Daemon& daemon) {
    Client client = daemon.connect();
    settle(daemon);
    const std::string sandbox = client.acquire().sandbox;
    settle(daemon, 1);
    add(client, sandbox);
  }
};

double restore_to_output(Client& client, const std::string& sandbox, const std::string& checkpoint) {
  rest(Millis(400));
  const TimePoint start = Clock::now();
  client.restore(sandbox, checkpoint);
  return time_to_output(client, sandbox, kEcho, start);
}

/// Each is taken of a sandbox that was restored from the one before.
std::string chain_of(Client& client, const std::string& sandbox, int depth) {
  std::string last;
  for (int i = 0; i < depth; ++i) {
    time_to_output(client, sandbox, kChange);
    client.restore(sandbox, last = client.checkpoint(sandbox).checkpoint);
  }
  return last;
}

void drop_from_page_cache(const std::string& folder) {
  for (const std::string& name : testing::names_in(folder))
    posix_fadvise(open_file(cat(folder, "/", name), O_RDONLY).get(), 0, 0, POSIX_FADV_DONTNEED);
}

/// In microseconds, one each millisecond for as long as `work` takes.
void ping_during(const Daemon& daemon, Samples& pings, const std::function<void()>& work) {
  const std::jthread pinger([&](const std::stop_token& stop) {
    Client client = daemon.connect();
    for (; !stop.stop_requested(); rest(Millis(1))) {
      const TimePoint start = Clock::now();
      client.call("ping");
      pings.push_back(milliseconds_since(start) * 1000);
    }
  });
  work();
}

}  // namespace

void checkpoint_pause(Report& report) {
  const Daemon small(kSmall, {"--warm", "1"});
  const Daemon large("templates.default.memory = '2GiB'", {"--warm", "1"});
  const Daemon restoring(kRestoring, {"--warm", "1"});
  Taken very_first;
  very_first.add_first(small);
  Taken().add_first(large);
  Taken().add_first(restoring);
  Machines peers;
  Taken in_small;
  Taken in_large;
  Taken in_restored;
  Samples limited;
  Samples unlimited;
  for (int round = 0; round < 9; ++round) {
    in_small.add_first(small);
    in_restored.add_first(restoring);
    in_large.add_first(large);
    settle(large);
    limited.push_back(peers.full_migration(kChange, true));
    unlimited.push_back(peers.full_migration(kChange, false));
  }
  Report::figure("a template's first checkpoint, to its reply", very_first.whole.median(), "ms");
  Report::figure("a checkpoint, to its reply", in_small.whole.median(), "ms");
  Report::figure("a full QEMU migration to a file", limited.median(), "ms");
  Report::figure("  with its limit on speed lifted", unlimited.median(), "ms");
  Report::figure("a checkpoint's pause", in_small.pause.median(), "ms");
  report.at_least("  shorter than the migration by", limited.median() / in_small.pause.median(), "times", 8);
  Report::figure("  shorter than the unlimited one by", unlimited.median() / in_small.pause.median(), "times");
  report.at_most("its size on disk, for 4 MiB changed", in_small.size.percentile(100), "MiB", 1.5 * kChangedMiB + 2);
  Report::figure("with no fork server: to its reply", in_restored.whole.median(), "ms");
  Report::figure("  its size on disk", in_restored.size.percentile(100), "MiB");
  Report::figure("  the pause", in_restored.pause.median(), "ms");
  report.at_most("  the pause with one, over that", in_small.pause.median() / in_restored.pause.median(), "times", 1.1);
  Report::figure("the pause in a 2 GiB guest", in_large.pause.median(), "ms");
  report.at_most("  over that in 256 MiB", in_large.pause.median() / in_small.pause.median(), "times", 2);

  Client client = small.connect();
  const std::string sandbox = client.acquire().sandbox;
  time_to_output(client, sandbox, script(R"sh(python3 -c "
import os
noise = os.urandom(4088)
with open('/big', 'wb') as file:
    for i in range(0, 262144, 256): file.write(b''.join(noise + n.to_bytes(8) for n in range(i, i + 256)))")sh"));
  Taken filled;
  filled.add(client, sandbox);
  Taken quiet;
  Taken busy;
  for (int i = 0; i < 5; ++i) quiet.add(client, sandbox);
  time_to_output(client, sandbox, script("while sleep 0.02; do date >/log; sync /log; done >/dev/null 2>&1 & true"));
  for (int i = 0; i < 5; ++i) busy.add(client, sandbox);
  Report::figure("with 1 GiB on the disk: the pause, when that is new", filled.pause.median(), "ms");
  Report::figure("  to its reply", filled.whole.median(), "ms");
  Report::figure("  the pause of later ones", quiet.pause.median(), "ms");
  Report::figure("  to their reply", quiet.whole.median(), "ms");
  Report::figure("  the pause while the disk is being written", busy.pause.median(), "ms");
}

void restores(Report& report) {
  Daemon daemon(kSmall, {"--warm", "0"});
  const Daemon uncached(cat(kSmall, "checkpoints.cache = '0MiB'"), {"--warm", "0"});
  const Daemon restoring(kRestoring, {"--warm", "0"});
  std::string deep;
  {
    Client client = daemon.connect();
    Client other = uncached.connect();
    Client plain = restoring.connect();
    for (const Daemon* one : {&std::as_const(daemon), &uncached}) settle(*one);
    const std::string plains = plain.acquire().sandbox;
    const std::string of_restored = chain_of(plain, plains, 1);
    const std::string sandbox = client.acquire().sandbox;
    const std::string others = other.acquire().sandbox;
    const std::string shallow = chain_of(client, sandbox, 1);
    const std::string packed = chain_of(other, others, 1);
    deep = chain_of(client, sandbox, 19);
    client.restore(sandbox, shallow);
    Samples misses;
    Samples at_1;
    Samples unforked;
    Samples at_20;
    Samples unpacked;
    for (int round = 0; round < 15; ++round) {
      settle(restoring, 1);
      misses.push_back(acquire_and_run(plain, false, kEcho));
      unforked.push_back(restore_to_output(plain, plains, of_restored));
      at_1.push_back(restore_to_output(client, sandbox, shallow));
      at_20.push_back(restore_to_output(client, sandbox, deep));
      unpacked.push_back(restore_to_output(other, others, packed));
    }
    Report::figure("with no fork server: a miss to the output of /bin/echo", misses.median(), "ms");
    Report::figure("  a restore to that output", unforked.median(), "ms");
    Report::figure("a restore to that output", at_1.median(), "ms");
    report.at_most("  over the miss", at_1.median() / misses.median(), "times", 1.5);
    Report::figure("the same at depth 20", at_20.median(), "ms");
    report.at_most("  over the miss", at_20.median() / misses.median(), "times", 1.5);
    Report::figure("at depth 1, when it has to be unpacked first", unpacked.median(), "ms");
  }
  Samples cold;
  for (int round = 0; round < 5; ++round) {
    daemon.stop(SIGTERM);
    drop_from_page_cache(daemon.folder() / "state/checkpoints/blobs");
    daemon.start();
    settle(daemon);
    Client client = daemon.connect();
    const TimePoint start = Clock::now();
    cold.push_back(time_to_output(client, client.acquire({{.checkpoint = deep}}).sandbox, kEcho, start));
  }
  Report::figure("at depth 20, in a new daemon, with nothing in the page cache", cold.median(), "ms");
}

// Each step leaves a small file, as an agent's does.
void chains(Report& report) {
  constexpr int kSamples = 10;
  const Daemon daemon(cat(kSmall, "proxy_uids = [", geteuid(), "]\ncheckpoints.cache = '0MiB'"), {"--warm", "0"});
  Client client = daemon.connect();
  Client other = daemon.connect();
  const std::string sandbox = client.acquire().sandbox;
  std::vector<std::string> chain;
  std::vector<std::array<double, 2>> costs;
  for (const size_t depth : {20, 200, 2000}) {
    Samples replies;
    double size = 0;
    while (chain.size() < depth) {
      time_to_output(client, sandbox, script(cat("head -c 4K /dev/urandom >/step-", chain.size())));
      const double before = stored_mib(client);
      const TimePoint start = Clock::now();
      chain.push_back(client.checkpoint(sandbox).checkpoint);
      if (chain.size() + kSamples > depth) replies.push_back(milliseconds_since(start));
      if (2 * chain.size() > depth) size += (stored_mib(client) - before) / (static_cast<double>(depth) / 2);
    }
    Samples restores;
    const Job count{{"/bin/sh", "-c", "set /step-*; echo $#"}, cat(depth)};
    while (restores.size() < kSamples) {
      const TimePoint start = Clock::now();
      const std::string copy = other.acquire({{.checkpoint = chain.back()}}).sandbox;
      restores.push_back(time_to_output(other, copy, kEcho, start));
      time_to_output(other, copy, count);
      other.release(copy);
    }
    costs.push_back({replies.median(), size});
    Report::figure(cat("at depth ", depth, ": a checkpoint, to its reply"), replies.median(), "ms");
    Report::figure("  the store's growth for each, in the later half", size, "MiB");
    Report::figure("  a start from it, to the output of /bin/echo", restores.median(), "ms");
  }
  // A start unpacks all that the machine holds, which grows with each step, so it has no such target.
  for (size_t i = 0; const char* what : {"a checkpoint's time", "its size"}) {
    report.at_most(cat(what, " at 2,000 over that at 20"), costs.back().at(i) / costs.front().at(i), "times", 2);
    ++i;
  }

  const std::string others = other.call("acquire", {{"tenant", "other"}})["sandbox"].text();
  const auto checkpoint_and_delete = [&] {
    const TimePoint start = Clock::now();
    const protocol::Value taken = other.call("checkpoint", {{"sandbox", others}, {"tenant", "other"}});
    other.call("delete_checkpoint", {{"checkpoint", taken["checkpoint"].text()}, {"tenant", "other"}});
    return milliseconds_since(start);
  };
  Samples alone;
  while (alone.size() < kSamples) alone.push_back(checkpoint_and_delete());
  Samples meanwhile;
  const TimePoint start = Clock::now();
  {
    const std::jthread neighbour([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) meanwhile.push_back(checkpoint_and_delete());
    });
    std::deque<Client::RequestId> open;
    for (const std::string& one : chain) {
      open.push_back(client.submit("delete_checkpoint", {{"checkpoint", one}}));
      for (; open.size() > (one == chain.back() ? 0 : 200); open.pop_front()) client.wait(open.front());
    }
  }
  Report::figure("deleting the chain, 200 requests at once: for each", milliseconds_since(start) / 2000, "ms");
  Report::figure("another owner's checkpoint and deletion, alone", alone.median(), "ms");
  Report::figure("  meanwhile", meanwhile.median(), "ms");
  Report::figure("  the slowest", meanwhile.percentile(100), "ms");
  report.at_most("  meanwhile over alone", meanwhile.median() / alone.median(), "times", 2);
}

void forks(Report& report) {
  const Daemon daemon(kSmall, {"--warm", "1"});
  Client client = daemon.connect();
  settle(daemon);
  const std::string source = client.acquire().sandbox;
  time_to_output(client, source, kChange);
  const std::string saved = client.checkpoint(source).checkpoint;
  settle(daemon, 1);
  const Daemon restoring(kRestoring, {"--warm", "2"});
  settle(restoring);
  const TimePoint start = Clock::now();
  const std::vector<std::string> copies = client.fork(source, 8);
  Report::figure("a fork of 8, to its reply", milliseconds_since(start), "ms");

  // Most of an emulated machine's own memory is translated code, so they run what a restored one is primed with.
  Samples sizes;
  const double clone_size = private_mib_each(restoring).percentile(100);
  const protocol::Value listed = client.call("list");
  for (const protocol::Value& one : listed["sandboxes"].items()) {
    for (int i = 0; i < 3; ++i) time_to_output(client, one["sandbox"].text(), script("/bin/echo >/dev/null"));
  }
  // Only now, as a shared page counts as private while one process alone has touched it.
  for (const protocol::Value& one : listed["sandboxes"].items()) {
    if (one["sandbox"].text() != source) sizes.push_back(private_mib(static_cast<pid_t>(one["host_pid"].number())));
  }
  Report::figure("private memory of a pool's restored clone", clone_size, "MiB");
  Report::figure("that of the largest copy", sizes.percentile(100), "MiB");
  report.at_most("  over the clone's", sizes.percentile(100) / clone_size, "times", 1.2);

  const auto keep_busy = [&](std::span<const std::string> sandboxes) {
    std::vector<Client::RequestId> spins;
    for (const std::string& one : sandboxes) {
      spins.push_back(client.submit(
          "exec",
          {{"sandbox", one}, {"argv", protocol::Array{"sh", "-c", "while :; do :; done"}}, {"timeout_ms", 1500}}));
    }
    for (const auto id : spins) client.wait(id);
  };
  Samples beside_two;
  Samples beside_eight;
  Samples meanwhile;
  for (int round = 0; round < 5; ++round) {
    settle(daemon, 9);
    ping_during(daemon, beside_two, [&] { keep_busy({copies.data(), 2}); });
    ping_during(daemon, beside_eight, [&] { keep_busy(copies); });
    ping_during(daemon, meanwhile, [&] {
      time_to_output(client, source, kChange);
      const std::string latest = client.checkpoint(source).checkpoint;
      for (const std::string& copy : client.fork(source, 8)) client.release(copy);
      client.restore(source, saved);
      client.call("delete_checkpoint", {{"checkpoint", latest}});
    });
  }
  Report::figure("ping's p99 beside 2 busy sandboxes", beside_two.percentile(99), "us");
  Report::figure("beside 8, as many as a fork makes", beside_eight.percentile(99), "us");
  Report::figure("beside checkpoints, forks of 8, restores and deletions", meanwhile.percentile(99), "us");
  Report::figure("  over that beside 2", meanwhile.percentile(99) / beside_two.percentile(99), "times");
  report.at_most("  over that beside 8", meanwhile.percentile(99) / beside_eight.percentile(99), "times", 3);
}

}  // namespace sandpool::bench
