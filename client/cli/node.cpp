// `sandpool health`, `drain`, `upgrade` and `shutdown`: for schedulers, and for looking after a host that is in
// service.
#include <algorithm>
#include <thread>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "core/text.h"

namespace sandpool::cli {
namespace {

constexpr Millis kProbePatience{10'000};
constexpr Millis kDrainPoll{200};
constexpr Millis kLoadPoll{20};
constexpr Millis kLongestLoad = std::chrono::minutes(1);

std::string why_unready(const protocol::Value& stats) {
  if (stats["draining"] == protocol::Value(true)) return "the daemon is draining";
  if (stats["disk_full"] == protocol::Value(true)) return "the disk of the state folder is full; free some space there";
  for (const protocol::Value& pool : stats["pools"].items()) {
    if (pool["kind"].text() != "configured") continue;
    if (!pool["blocked"].is_nil()) return cat("template ", pool["template"].text(), ": ", pool["blocked"].text());
    if (pool["state"].text() == "ready") continue;
    const bool failed = pool["state"].text() == "failed";
    return cat("template ", pool["template"].text(), failed ? " failed; see `sandpool stats`" : " is being built");
  }
  return {};
}

bool is_loading(const protocol::Value& stats) {
  return std::ranges::any_of(stats["pools"].items(), [](const protocol::Value& pool) {
    return pool["kind"].text() == "configured" && pool["state"].text() == "building";
  });
}

void await_close(Client& client) {
  try {
    client.wait_until([] { return false; });
  } catch (const Failure& failure) {
    if (failure.error().code != Code::unavailable) throw;
  }
}

}  // namespace

int health(const Options& options) {
  Client client = connect_if_running(options);
  client.set_timeout(kProbePatience);
  const std::string why = why_unready(client.call("stats"));
  options.json ? print_json(protocol::Map{{"ready", why.empty()}, {"why", why.empty() ? protocol::Value() : why}})
               : print_line(why.empty() ? "ready" : printable(why));
  return why.empty() ? 0 : 1;
}

int drain(const Options& options) {
  const TimePoint deadline = Clock::now() + duration(options.wait, "--wait").value_or(Millis(0));
  Client client = connect_if_running(options);
  client.set_timeout(kProbePatience);
  const auto ask = [&] { return client.call("drain", {{"undo", options.undo}})["sandboxes"].number(); };
  uint64_t left = ask();
  while (left > 0 && Clock::now() < deadline) {
    std::this_thread::sleep_for(kDrainPoll);
    if (!client.call("stats")["draining"].flag()) throw Failure(Code::cancelled, "somebody has undone the drain");
    left = ask();
  }
  options.json ? print_json(protocol::Map{{"draining", !options.undo}, {"sandboxes", left}})
               : print_line(cat(options.undo ? "serving" : "draining", "; sandboxes: ", left));
  return options.wait && left > 0 ? 1 : 0;
}

// The daemon closes the connection when it has saved its sandboxes.
int shut_down(const Options& options) {
  Client client = connect_if_running(options);
  client.call("shutdown");
  const StatusLine status("saving the detached sandboxes");
  await_close(client);
  if (options.json) print_json(protocol::Map());
  return 0;
}

// The old daemon answers when the new one is known to work, and closes the connection when that is about to start.
int upgrade(const Options& options) {
  Client old = connect_if_running(options);
  const std::string from = old.call("ping")["version"].text();
  const StatusLine status("waiting for the new release");
  old.call("upgrade");
  const TimePoint asked = Clock::now();
  await_close(old);
  Client next = connect_if_running(options);
  const std::string to = next.call("ping")["version"].text();
  if (Millis(next.call("stats")["uptime_ms"].number()) > elapsed(asked))
    throw Failure(Code::unavailable, "the new daemon did not start, and the old one goes on; see its log");
  // It has only to load what was built before the handover. Then `health` can follow at once.
  for (const TimePoint since = Clock::now(); is_loading(next.call("stats")) && elapsed(since) < kLongestLoad;)
    std::this_thread::sleep_for(kLoadPoll);
  options.json ? print_json(protocol::Map{{"from", from}, {"to", to}})
               : print_line(printable(cat("upgraded from ", from, " to ", to)));
  return 0;
}

}  // namespace sandpool::cli
