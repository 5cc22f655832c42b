// sandpool-load: the load generator's options, help and exit codes.
#include <fcntl.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <csignal>

#include "bench/load/report.h"
#include "client/cli/output.h"
#include "config/config.h"
#include "core/fd.h"
#include "core/manual.h"
#include "core/paths.h"
#include "core/text.h"

namespace sandpool::load {
namespace {

constexpr int kFailuresExit = 1;
constexpr int kWrongAnswerExit = 2;
constexpr int kCannotRunExit = 125;
constexpr int kInterruptedExit = 130;

constexpr const char* kFooter = R"(Scenarios:
  ping       a round trip to the daemon
  acquire    take a sandbox
  run        a one-shot command in a fresh sandbox
  sustained  the same after 2 s that use up the warm reserve, with the CPU time that each takes
  agent      take a sandbox, then three commands and four file ops
  bulk       take a sandbox, upload a file and download it
  chaos      mixed work on a daemon of its own, under faults; then a search for leaks

Modes:
  closed   each connection sends again as soon as it is free
  poisson  requests are due at random times, at --rate on average
  burst    --burst requests are due at once, at --rate on average
  ramp     like poisson, while the rate goes from --rate to --ramp-to
In all but closed, latency counts from when a request was due, even if no connection was free then.

Exit codes: 0 all was well; 1 requests failed or went unsent, or chaos found a problem; 2 an answer was wrong;
125 it could not run; 130 it was interrupted. Ctrl-C ends the run early and still reports.

Examples:
  sandpool-load --scenario ping --connections 64 --duration 5s
  sandpool-load --scenario run --mode poisson --rate 2 --duration 1m --svg run.svg
  sandpool-load --scenario acquire --mode burst --rate 1 --burst 8 --connections 8 --json
  sandpool-load --scenario bulk --size 64M --connections 1 --count 3
  sandpool-load --scenario chaos --duration 10m --seed 7)";

std::atomic<bool> interrupted{false};

[[noreturn]] void refuse(const std::string& message) { throw Failure(Code::bad_request, message); }

/// Opened before the run, so that a bad path wastes none. A run that cannot start leaves the path as it was.
class PlotFile {
 public:
  explicit PlotFile(const std::string& path) : path_(path), remove_(access(path.c_str(), F_OK) != 0) {
    file_.reset(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666));  // a FIFO would block
    if (!file_) refuse(cat("cannot write --svg ", quote(path), ": ", errno_text(errno), "; choose another path"));
  }
  PlotFile(const PlotFile&) = delete;
  PlotFile& operator=(const PlotFile&) = delete;
  ~PlotFile() {
    if (remove_) unlink(path_.c_str());
  }

  void save(std::string_view svg) {
    write_text(path_, svg, 0666);
    remove_ = false;
  }

 private:
  std::string path_;
  bool remove_;
  Fd file_;
};

class Program {
 public:
  Program() {
    app_.set_version_flag("--version", "sandpool-load " SANDPOOL_VERSION);
    app_.footer(kFooter);
    const Plan usual;
    const auto range = [](Millis value, Millis most) {
      return cat(" (default: ", format_duration(value), "; at most ", format_duration(most), ")");
    };
    add("--socket", "PATH", "The daemon's socket (default: $SANDPOOL_SOCKET, or where sandpoold listens by default)");
    add("--scenario", "NAME", cat(join(kScenarioNames, ", "), " (default: ", name_of(usual.scenario), ")"));
    add("--mode", "NAME", cat(join(kModeNames, ", "), " (default: ", name_of(usual.mode), ")"));
    add("--rate", "NUMBER", cat("Requests a second, for all modes but closed (at most ", kHighestRate, ")"));
    add("--ramp-to", "NUMBER", "The rate at the end of a ramp (the same limit)");
    add("--burst", "COUNT", cat("Requests in each burst (at most ", kMostRequests, ")"));
    add("--connections", "COUNT",
        cat("Each carries one request at a time (default: ", usual.connections, "; at most ", kMostConnections, ")"));
    add("--duration", "DURATION", "How long to send for" + range(usual.duration, kLongestRun));
    add("--count", "COUNT",
        cat("Stop after this many requests (at most ", kMostRequests, "); --duration then defaults to ",
            format_duration(kLongestRun), ", except for a ramp"));
    add("--grace", "DURATION",
        "How long after that overdue requests are still sent" + range(usual.grace, kLongestWait));
    add("--template", "NAME", "The template (default: default)");
    add("--wait", "DURATION", "How long a request may queue for a sandbox" + range(usual.wait, kLongestWait));
    add("--timeout", "DURATION", "How long it may take beyond that" + range(usual.timeout, kLongestWait));
    add("--size", "SIZE",
        cat("Of the file for bulk (default: ", format_size(usual.size), "; at most ", format_size(kLargestBulk), ")"));
    add("--seed", "NUMBER", cat("Decides the schedule and the contents (default: ", usual.seed, ")"));
    add("--backend", "NAME", cat("For chaos: ", join(backend_names(), ", "), " (default: ", usual.backend, ")"));
    add("--crashes", "COUNT",
        cat("For chaos: kill the daemon this often, in place of the other faults (at most ", kMostCrashes, ")"));
    app_.add_flag("--no-fork-server")->description("For chaos: restore emulated sandboxes instead of forking them");
    add("--svg", "FILE", "Also plot the latencies");
    app_.add_flag("--json")->description("Print the report, or the error, as one line of JSON");
    manual::offer(app_, 1);
  }

  int run(int argc, char** argv) {
    json_ = std::find(argv + 1, argv + argc, std::string_view("--json")) != argv + argc;
    try {
      app_.parse(argc, argv);
      const Plan plan = read_plan();
      for (const int number : {SIGINT, SIGTERM}) std::signal(number, [](int) { interrupted = true; });
      return plan.scenario == Scenario::chaos ? wreak_chaos(plan) : measure(plan);
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0) return app_.exit(error);
      complain({Code::bad_request, cat(error.what(), "; see --help")});
    } catch (const std::exception& exception) {
      complain(to_error(exception));
    }
    return interrupted ? kInterruptedExit : kCannotRunExit;
  }

 private:
  void add(const char* option, const char* type, const std::string& help) {
    app_.add_option(option, values_[option], help)->type_name(type);
  }

  bool given(const char* option) const { return app_.count(option) > 0; }

  void complain(const Error& error) const {
    if (json_) return cli::print_error(error, true);
    std::fputs(cat("sandpool-load: ", printable(error.message), " [", code_name(error.code), "]\n").c_str(), stderr);
  }

  template <class Number>
  void read_number(const char* option, Number& number) const {
    if (!given(option)) return;
    const std::string& text = values_.at(option);
    const auto [end, problem] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (problem == std::errc() && end == text.data() + text.size()) return;
    refuse(cat(option, " ", quote(text), " is not ", std::integral<Number> ? "a whole number" : "a number",
               " in range; see --help for its limit"));
  }

  void read_duration(const char* option, Millis& duration) const {
    if (!given(option)) return;
    const std::string& text = values_.at(option);
    const bool bare_number = text.find_first_not_of("0123456789.") == std::string::npos;
    const auto parsed = parse_duration(bare_number ? text + "s" : text);
    if (!parsed) refuse(cat(option, " ", quote(text), " is not a duration; write it like 500ms, 30s or 5m"));
    duration = *parsed;
  }

  template <class Enum>
  void read_name(const char* option, std::span<const std::string_view> names, Enum& choice) const {
    if (!given(option)) return;
    const std::string& text = values_.at(option);
    const auto found = std::ranges::find(names, text);
    if (found == names.end())
      refuse(cat("unknown ", option, " ", quote(text), "; ", suggest(text, {names.begin(), names.end()})));
    choice = static_cast<Enum>(found - names.begin());
  }

  void check_combination(const Plan& plan) const {
    const auto only_if = [&](const char* option, bool applies, std::string_view setting) {
      if (given(option) && !applies)
        refuse(cat(option, " applies only to ", setting, "; choose that, or leave it out"));
    };
    const auto needed_if = [&](const char* option, bool applies, std::string_view setting) {
      only_if(option, applies, setting);
      if (applies && !given(option)) refuse(cat("--mode ", name_of(plan.mode), " needs ", option, "; see --help"));
    };
    const bool chaos = plan.scenario == Scenario::chaos;
    if (chaos && given("--socket"))
      refuse("--scenario chaos starts a daemon of its own, so that it harms none that is in use; leave --socket out");
    for (const char* option : {"--mode", "--count", "--template", "--svg"})
      only_if(option, !chaos, "a --scenario other than chaos");
    if (plan.scenario == Scenario::sustained && given("--mode"))
      refuse("--scenario sustained is always a closed loop; leave --mode out");
    for (const char* option : {"--backend", "--crashes", "--no-fork-server"})
      only_if(option, chaos, "--scenario chaos");
    only_if("--duration", !given("--crashes"), "a run without --crashes");
    needed_if("--rate", plan.mode != Mode::closed, "--mode poisson, burst or ramp");
    needed_if("--burst", plan.mode == Mode::burst, "--mode burst");
    needed_if("--ramp-to", plan.mode == Mode::ramp, "--mode ramp");
    only_if("--grace", plan.mode != Mode::closed, "--mode poisson, burst or ramp");
    only_if("--size", plan.scenario == Scenario::bulk, "--scenario bulk");
    for (const char* option : {"--template", "--wait"})
      only_if(option, plan.scenario != Scenario::ping, "a --scenario other than ping");
  }

  Plan read_plan() const {
    Plan plan;
    read_name("--scenario", kScenarioNames, plan.scenario);
    read_name("--mode", kModeNames, plan.mode);
    check_combination(plan);
    read_number("--rate", plan.rate);
    read_number("--ramp-to", plan.ramp_to);
    read_number("--burst", plan.burst);
    read_number("--connections", plan.connections);
    read_number("--crashes", plan.crashes);
    read_number("--seed", plan.seed);
    if (given("--count")) read_number("--count", plan.count.emplace());
    if (plan.count && plan.mode != Mode::ramp) plan.duration = kLongestRun;
    read_duration("--duration", plan.duration);
    read_duration("--grace", plan.grace);
    read_duration("--wait", plan.wait);
    read_duration("--timeout", plan.timeout);
    if (given("--template")) plan.template_name = values_.at("--template");
    if (given("--size")) {
      const auto size = parse_size(values_.at("--size"));
      if (!size) refuse(cat("--size ", quote(values_.at("--size")), " is not a size; write it like 100B, 64K or 16M"));
      plan.size = *size;
    }
    plan.fork_server = !given("--no-fork-server");
    if (given("--backend")) {
      size_t index = 0;
      read_name("--backend", backend_names(), index);
      plan.backend = backend_names()[index];
    }
    validate(plan);
    if (plan.scenario == Scenario::chaos) return plan;
    plan.socket = values_.at("--socket");
    if (plan.socket.empty())
      plan.socket =
          environment("SANDPOOL_SOCKET").empty() ? socket_for_clients(load_config("").socket) : default_socket();
    return plan;
  }

  int measure(const Plan& plan) {
    std::optional<PlotFile> plot;
    if (given("--svg")) plot.emplace(values_.at("--svg"));

    const Outcome outcome = run_load(plan, &interrupted);
    const Summary summary = summarise(outcome);
    json_ ? print_json_report(outcome, summary) : print_text_report(outcome, summary);
    json_ = false;  // stdout has had its one line
    if (plot) plot->save(plot_svg(outcome));

    if (summary.wrong > 0) return kWrongAnswerExit;
    if (outcome.ending == Ending::interrupted) return kInterruptedExit;
    return summary.clean() ? 0 : kFailuresExit;
  }

  int wreak_chaos(const Plan& plan) const {
    const chaos::Findings findings = chaos::run(plan, interrupted);
    json_ ? print_json_report(findings) : print_text_report(findings);
    const chaos::Verdict verdict = chaos::verdict_on(findings);
    if (verdict == chaos::Verdict::wrong_answer) return kWrongAnswerExit;
    if (verdict == chaos::Verdict::interrupted) return kInterruptedExit;
    return verdict == chaos::Verdict::passed ? 0 : kFailuresExit;
  }

  CLI::App app_{"Puts load on a running sandpoold, checks every answer, and reports the latencies.", "sandpool-load"};
  /// As text, because CLI11 would read -1 as a huge count and 010 as octal.
  std::map<std::string, std::string> values_;
  bool json_ = false;
};

}  // namespace
}  // namespace sandpool::load

int main(int argc, char** argv) {
  sandpool::fill_standard_fds();
  try {
    return sandpool::load::Program().run(argc, argv);
  } catch (const std::exception& exception) {
    std::fprintf(stderr, "sandpool-load: %s\n", exception.what());
    return sandpool::load::kCannotRunExit;
  }
}
