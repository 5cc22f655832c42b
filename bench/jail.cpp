// What the jail costs: the same daemon with it and without, in turn.
#include "bench/bench.h"

namespace sandpool::bench {
namespace {

/// The medians with the jail and without. Which goes first alternates.
std::array<double, 2> with_and_without(const std::string& config, int rounds,
                                       const std::function<double(Client&)>& measure) {
  const std::array daemons{Daemon(config), Daemon("jail.enabled = false\n" + config)};
  std::array clients{daemons[0].connect(), daemons[1].connect()};
  const protocol::Value lacks = clients[0].call("stats")["missing_layers"];
  for (const auto& [layer, why] : lacks.entries()) std::puts(cat("  (without the layer ", layer, ")").c_str());
  std::array<Samples, 2> times;
  for (int turn = 0; turn < 2 * rounds; ++turn) {
    const size_t side = (turn + turn / 2) % 2;
    for (const Daemon& daemon : daemons) settle(daemon);
    times.at(side).push_back(measure(clients.at(side)));
  }
  return {times[0].median(), times[1].median()};
}

}  // namespace

void jail_cost(Report& report) {
  const auto show = [&](std::string_view what, std::array<double, 2> medians, const char* unit, double limit) {
    Report::figure(what, medians[0], unit);
    Report::figure("  with no jail", medians[1], unit);
    report.at_most("  the jail makes it", medians[0] / medians[1], "times", limit);
  };
  const auto miss = [](Client& client) { return acquire_and_run(client, false, kEcho); };
  show("empty pool to the output of /bin/echo", with_and_without("templates.default.warm = 0", 40, miss), "ms", 1.1);
  show("the same with no spare VMM", with_and_without("templates.default = {warm = 0, spare = 0}", 40, miss), "ms",
       1.1);

  const auto hit = [](Client& client) {
    for (int i = 0; i < 50; ++i) client.call("ping");
    const TimePoint start = Clock::now();
    const protocol::Value box = client.call("acquire");
    const double taken = 1000 * milliseconds_since(start);
    require(box["warm"].flag(), "a full pool missed");
    client.release(box["sandbox"].text());
    return taken;
  };
  // The target is that it adds nothing. The allowance is for the noise between two daemons.
  show("a warm acquire", with_and_without("templates.default.warm = 2", 60, hit), "us", 1.1);
}

}  // namespace sandpool::bench
