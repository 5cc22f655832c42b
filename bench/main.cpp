// sandpool-bench: runs the benchmarks, and prints each figure beside its target.
#include <algorithm>
#include <cstdio>
#include <thread>

#include "bench/bench.h"

namespace sandpool::bench {

void Report::figure(std::string_view what, double value, const char* unit) {
  std::printf("%-58s %11.2f %s\n", std::string(what).c_str(), value, unit);
  std::fflush(stdout);
}

void Report::at_most(std::string_view what, double value, const char* unit, double limit) {
  verdict(what, value, unit, "at most", limit, value <= limit);
}

void Report::at_least(std::string_view what, double value, const char* unit, double limit) {
  verdict(what, value, unit, "at least", limit, value >= limit);
}

void Report::verdict(std::string_view what, double value, const char* unit, const char* bound, double limit, bool met) {
  std::printf("%-58s %11.2f %-5s  target: %s %g, %s\n", std::string(what).c_str(), value, unit, bound, limit,
              met ? "met" : "MISSED");
  std::fflush(stdout);
  all_met_ = all_met_ && met;
}

double Samples::percentile(size_t percent) const {
  std::vector<double> sorted = *this;
  std::ranges::sort(sorted);
  return sorted.at((size() * percent + 99) / 100 - 1);
}

std::shared_ptr<const vmm::Backend> backend_measured() {
  return vmm::choose_backend({}, testing::backend_under_test()).backend;
}
std::string qemu_program() { return find_program("qemu-system-x86_64").value_or(""); }

double milliseconds_since(TimePoint start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

void rest(Millis time) { std::this_thread::sleep_for(time); }

void require(bool holds, std::string_view what) {
  if (!holds) throw Failure(Code::internal, std::string(what));
}

void settle(const Daemon& daemon, uint64_t leased) {
  if (!daemon.settle(leased)) throw Failure(Code::timeout, "the pool does not fill: " + daemon.log());
  rest(Millis(250));  // a spare VMM does not say when it is ready
}

double time_to_output(Client& client, const std::string& sandbox, const Job& job, TimePoint start) {
  protocol::Exec command;
  command.argv = job.argv;
  std::string output;
  double taken = 0;
  client.exec(sandbox, command, [&](std::string_view /*stream*/, std::string_view data) {
    output += data;
    taken = milliseconds_since(start);
  });
  require(output == job.line + "\n", "a sandbox gave the wrong answer " + quote(output));
  return taken;
}

double acquire_and_run(Client& client, bool warm, const Job& job) {
  const TimePoint start = Clock::now();
  const protocol::Acquired box = client.acquire();
  const double taken = time_to_output(client, box.sandbox, job, start);
  require(box.warm == warm, warm ? "a full pool missed" : "an empty pool hit");
  client.release(box.sandbox);
  return taken;
}

}  // namespace sandpool::bench

int main(int argc, char** argv) {
  using namespace sandpool::bench;
  const std::vector<std::pair<std::string_view, void (*)(Report&)>> all{{"acquire", warm_acquire},
                                                                        {"echo", warm_echo},
                                                                        {"miss", empty_pool},
                                                                        {"python", python},
                                                                        {"small", small_frames},
                                                                        {"bulk", bulk},
                                                                        {"scale", many_sandboxes},
                                                                        {"recovery", recovery},
                                                                        {"connections", many_connections},
                                                                        {"overload", overload},
                                                                        {"checkpoint", checkpoint_pause},
                                                                        {"restore", restores},
                                                                        {"fork", forks},
                                                                        {"code", ready_interpreter},
                                                                        {"jail", jail_cost},
                                                                        {"workspace", workspaces},
                                                                        {"images", shared_images},
                                                                        {"idle", idle_templates},
                                                                        {"sizes", sizes_and_volumes},
                                                                        {"network", network_cost},
                                                                        {"sustained", sustained},
                                                                        {"chain", chains},
                                                                        {"counts", counts}};
  std::vector<std::string_view> chosen(argv + 1, argv + argc);
  if (const auto option = std::ranges::find(chosen, "--backend"); chosen.end() - option >= 2) {
    setenv("SANDPOOL_TEST_BACKEND", option[1].data(), 1);
    chosen.erase(option, option + 2);
  }
  for (const std::string_view name : chosen) {
    if (std::ranges::any_of(all, [&](const auto& known) { return known.first == name; })) continue;
    std::string usage = "usage: sandpool-bench [--backend NAME]";
    for (const auto& known : all) usage += sandpool::cat(" [", known.first, "]");
    std::puts((usage + "\nRuns all but the last by default. Exits with 1 if a target is missed or cannot be measured.")
                  .c_str());
    return name == "--help" ? 0 : 2;
  }
  Report report;
  bool measured_all = true;
  for (const auto& [name, measure] : all) {
    if (chosen.empty() ? measure == counts : std::ranges::count(chosen, name) == 0) continue;
    try {
      const auto backend = backend_measured();
      std::puts(sandpool::cat("== ", name, ", on ", backend->version(), " (", backend->isolation(), ")").c_str());
      measure(report);
    } catch (const std::exception& exception) {
      std::printf("not measured: %s\n", exception.what());
      measured_all = false;
    }
  }
  return report.all_met() && measured_all ? 0 : 1;
}
