// The operator's commands.
#include "client/cli/parsing/parser.h"

namespace sandpool::cli {

void Parser::add_daemon_commands() {
  CLI::App& figures = add("stats", stats, "Show each template's pool, latencies and memory", "sandpool stats --watch");
  auto* watch =
      figures.add_flag("--watch", options_.watch, "Show them live, with their recent history, until interrupted");
  figures.add_option("--interval", options_.interval, "Between updates (default: 1s)")
      ->type_name("DURATION")
      ->needs(watch);
  figures.add_option("--count", options_.count, "Stop after this many updates")
      ->type_name("N")
      ->check(CLI::PositiveNumber)
      ->needs(watch);
  figures.add_flag("--prometheus", options_.prometheus, "Print them in Prometheus's text format")->excludes(watch);
  CLI::App& checks =
      add("doctor", doctor, "Check what this host offers, and say how to mend what it lacks; exits with 1 on a problem",
          "sandpool doctor");
  checks.add_option("--config", options_.config, "The daemon's configuration, if it is not in the default place")
      ->type_name("FILE");
  checks.add_option("--backend", options_.backend, "The daemon's --backend, if it is given one")->type_name("NAME");
  add("health", health, "Exit with 0 if the daemon is ready to hand out sandboxes, or with 1 and the reason",
      "sandpool health");
  CLI::App& out = add("drain", drain, "Have the daemon hand out no more sandboxes; those that it has go on",
                      "sandpool drain --wait 30m");
  auto* wait = out.add_option("--wait", options_.wait, "Wait this long for them to end; exits with 1 if any is left");
  out.add_flag("--undo", options_.undo, "Hand them out again")->excludes(wait->type_name("DURATION"));
  add("upgrade", upgrade, "Have the daemon hand over to the release that is installed now; its sandboxes go on",
      "sandpool upgrade");
  add("shutdown", shut_down, "Stop the daemon as SIGTERM does, which moves detached sandboxes to disk",
      "sandpool shutdown");
}

}  // namespace sandpool::cli
