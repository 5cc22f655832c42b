// How soon a daemon that was killed answers again, and has all its sandboxes back.
#include "bench/bench.h"

namespace sandpool::bench {

void recovery(Report& report) {
  constexpr int kCrashes = 3;
  Daemon daemon("limits.memory = '2T'\ntemplates.default.spare = 0", {"--warm", "8", "--max", "1020"});
  std::vector<std::string> held;
  std::vector<double> first_answers;
  std::vector<double> last_answers;
  for (const size_t live : {100, 1000}) {
    settle(daemon, held.size());
    for (Client client = daemon.connect(); held.size() < live;)
      held.push_back(client.call("acquire", {{"detached", true}})["sandbox"].text());
    std::array<Samples, 3> times;
    for (int crash = 0; crash < kCrashes; ++crash) {
      settle(daemon, live);
      daemon.stop(SIGKILL);
      rest(Millis(1000));
      const TimePoint start = Clock::now();
      daemon.start();
      times[0].push_back(milliseconds_since(start));
      Client client = daemon.connect();
      times[1].push_back(time_to_output(client, held.back(), kEcho, start));
      for (const std::string& box : held) client.call("stat", {{"sandbox", box}, {"path", "/"}});
      times[2].push_back(milliseconds_since(start));
    }
    Report::figure(cat(live, " live: from the start to the first answer"), times[0].median(), "ms");
    Report::figure("  to a command's output", times[1].median(), "ms");
    Report::figure("  to an answer from every sandbox", times[2].median(), "ms");
    first_answers.push_back(times[0].median());
    last_answers.push_back(times[2].median());
  }
  report.at_most("the first answer, 1,000 over 100", first_answers[1] / first_answers[0], "times", 10);
  Report::figure("every sandbox, 1,000 over 100", last_answers[1] / last_answers[0], "times");
  Client client = daemon.connect();
  for (const std::string& box : held) client.release(box);
  daemon.stop(SIGTERM);
}

}  // namespace sandpool::bench
