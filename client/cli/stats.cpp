// `sandpool stats`: as tables, live, or for a program.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <deque>
#include <thread>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/prometheus.h"
#include "core/text.h"

namespace sandpool::cli {
namespace {

using protocol::Value;
using Rows = std::vector<std::vector<std::string>>;

constexpr Millis kShortestInterval{50};
constexpr Millis kPatience{10'000};
constexpr size_t kHistory = 48;

std::string tenths(double number) {
  const auto scaled = static_cast<uint64_t>(number * 10 + 0.5);  // NOLINT(bugprone-incorrect-roundings): never negative
  return cat(scaled / 10, ".", scaled % 10);
}

std::string microseconds(uint64_t time) {
  if (time < 1000) return cat(time, "us");
  return time < 1'000'000 ? tenths(time / 1e3) + "ms" : tenths(time / 1e6) + "s";
}

std::string ratio(uint64_t part, uint64_t whole, double scale, const char* unit) {
  return whole == 0 ? "-" : tenths(scale * part / whole) + unit;
}

void print_stats(const Value& stats) {
  const bool mixed = std::ranges::any_of(stats["pools"].items(),
                                         [&](const Value& pool) { return pool["backend"] != stats["backend"]; });
  print_line(cat(mixed ? "weakest " : "", "back end ", stats["backend"].text(), ", isolation ",
                 stats["isolation"].text(), ", up ", format_duration(Millis(stats["uptime_ms"].number())), ", ",
                 stats["connections"].number(), " connected, daemon ",
                 format_size(stats["daemon_memory_bytes"].number()), ", network ",
                 format_size(stats["network_sent_bytes"].number()), " out and ",
                 format_size(stats["network_received_bytes"].number()), " in",
                 stats["batching"].flag() ? "\n" : ", batching off\n"));
  Rows counts{{"TEMPLATE", "STATE", "WARM", "STARTING", "LEASED", "WAITING", "MAX", "HITS", "MISSES", "FAILURES",
               "HIT RATE", "MEMORY", "FRAMES/WRITE"}};
  Rows times{{"TEMPLATE", "LATENCY", "COUNT", "P50", "P90", "P99", "MAX"}};
  std::vector<std::string> notes;
  if (const Value& store = stats["store"];
      store["checkpoints"].number() + store["sandboxes"].number() + store["base_bytes"].number() > 0) {
    const auto size = [&](const char* field) { return format_size(store[field].number()); };
    notes.push_back(cat("store: ", store["checkpoints"].number(), " checkpoints and ", store["sandboxes"].number(),
                        " saved sandboxes in ", size("bytes"), " of ", size("quota_bytes"), ", their templates in ",
                        size("base_bytes"), "; ", size("memory_bytes"), " of memory"));
  }
  if (stats["draining"] == Value(true)) notes.emplace_back("draining: it hands out no sandboxes");
  if (stats["disk_full"] == Value(true))
    notes.emplace_back("the disk of the state folder is full: sandboxes that write wait until you free some space");
  if (stats["event_loop"] == Value("epoll")) notes.emplace_back("running on epoll, as io_uring is not available");
  if (!stats["reload_failure"].is_nil())
    notes.push_back("the configuration was not reloaded: " + stats["reload_failure"].text());
  for (const std::string& lack : missing_layers(stats)) notes.push_back(lack);
  for (const Value& pool : stats["pools"].items()) {
    if (pool["missing_layers"].is_nil()) continue;
    std::vector<std::string> own;
    for (const Value& layer : pool["missing_layers"].items()) {
      if (stats["missing_layers"][layer.text()].is_nil()) own.push_back(layer.text());
    }
    if (!own.empty()) notes.push_back(cat(pool["template"].text(), ": its back end has no layer ", join(own, " or ")));
  }
  for (const Value& pool : stats["pools"].items()) {
    const std::string& name = pool["template"].text();
    const auto number = [&](const char* field) { return pool[field].number(); };
    counts.push_back({name, pool["state"].text(), cat(number("warm"), "/", number("warm_target"))});
    for (const char* count : {"starting", "leased", "waiting", "max", "hits", "misses", "failures"})
      counts.back().push_back(cat(number(count)));
    counts.back().insert(counts.back().end(),
                         {ratio(number("hits"), number("hits") + number("misses"), 100, "%"),
                          format_size(number("memory_bytes")), ratio(number("frames"), number("writes"), 1, "")});
    for (const char* what : {"acquire", "restore", "exec"}) {
      const Value& latency = pool[cat(what, "_us")];
      times.push_back({name, what, cat(latency["count"].number())});
      for (const char* rank : {"p50", "p90", "p99", "max"})
        times.back().push_back(latency[rank].is_nil() ? "-" : microseconds(latency[rank].number()));
    }
    if (mixed)
      notes.push_back(cat(name, " runs on ", pool["backend"].text(), ", with isolation ", pool["isolation"].text()));
    if (pool["shares_memory"] == Value(false))
      notes.push_back(cat(name, "'s memory is copied for each sandbox, not shared"));
    if (const std::string how = how_made(pool); !how.empty()) notes.push_back(cat(name, ": ", how));
    if (!pool["step"].is_nil()) notes.push_back(cat(name, " is being built: ", pool["step"].text()));
    if (!pool["blocked"].is_nil()) {
      notes.push_back(cat(name, ": ", pool["blocked"].text()));
    } else if (!pool["last_failure"].is_nil()) {
      notes.push_back(cat(name, " last failed with: ", pool["last_failure"].text()));
    }
  }
  print_table(counts);
  print_line("");
  print_table(times);
  for (const std::string& note : notes) print_line("\n" + printable(note));
}

class History {
 public:
  void add(const Value& stats) {
    const double seconds = last_.is_nil() ? 0 : (stats["uptime_ms"].number() - last_["uptime_ms"].number()) / 1e3;
    rows_ = {{"TEMPLATE", "HISTORY", "NOW", "PEAK", ""}};
    for (size_t i = 0; seconds > 0 && i < stats["pools"].items().size(); ++i) {
      add_pool(stats["pools"].items()[i], last_["pools"].items().at(i), seconds);
    }
    last_ = stats;
  }

  const Rows& rows() const { return rows_; }

 private:
  using Format = std::string (*)(double);

  void add_pool(const Value& now, const Value& before, double seconds) {
    const std::string& name = now["template"].text();
    const auto growth = [](const Value& to, const Value& from, const char* field) {
      return static_cast<double>(to[field].number() - from[field].number());
    };
    const Format whole = [](double value) { return cat(static_cast<uint64_t>(value)); };
    for (const char* count : {"warm", "leased", "waiting"}) add_row(name, count, now[count].number(), whole);
    add_row(name, "hits/s", growth(now, before, "hits") / seconds, tenths);
    add_row(name, "misses/s", growth(now, before, "misses") / seconds, tenths);
    for (const char* what : {"acquire", "exec"}) {
      const std::string field = cat(what, "_us");
      add_row(name, cat("mean ", what),
              growth(now[field], before[field], "sum") / std::max(growth(now[field], before[field], "count"), 1.0),
              [](double time) { return time == 0 ? std::string("-") : microseconds(time); });
    }
    add_row(name, "memory", now["memory_bytes"].number(), [](double bytes) { return format_size(bytes); });
  }

  void add_row(const std::string& name, const std::string& what, double value, Format format) {
    static constexpr std::array kBars{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
    std::deque<double>& series = series_[{name, what}];
    series.push_back(value);
    if (series.size() > kHistory) series.pop_front();
    const double peak = *std::ranges::max_element(series);
    std::string line;
    for (const double point : series)
      line += kBars.at(point > 0 ? 1 + static_cast<size_t>(point / peak * (kBars.size() - 2)) : 0);
    rows_.push_back({name, what, format(value), format(peak), line});
  }

  Value last_;
  std::map<std::pair<std::string, std::string>, std::deque<double>> series_;
  Rows rows_;
};

void watch(Client& client, const Options& options, Millis interval) {
  const bool terminal = isatty(STDOUT_FILENO) != 0;
  History history;
  for (uint64_t shown = 0; shown != options.count; ++shown) {
    if (shown > 0) std::this_thread::sleep_for(interval);
    const Value stats = client.call("stats");
    if (options.json) {
      print_json(stats);
      continue;
    }
    history.add(stats);
    write_all(STDOUT_FILENO, terminal ? "\x1b[H\x1b[J" : shown > 0 ? "\n" : "", "the output");
    print_stats(stats);
    if (history.rows().size() == 1) continue;
    print_line("");
    print_table(history.rows());
  }
}

}  // namespace

std::string how_made(const Value& pool) {
  const Value& server = pool["fork_server"];
  if (server.is_nil() || pool["isolation"].text() != "emulated") return {};
  return server["in_use"].flag() ? "its sandboxes are forked from a fork server"
                                 : "its sandboxes are restored instead of forked, as " + server["why_not"].text();
}

std::vector<std::string> missing_layers(const Value& stats) {
  const auto* lacks = stats["missing_layers"].get_if<protocol::Map>();
  std::map<std::string, std::vector<std::string_view>> by_cause;
  for (size_t i = 0; lacks != nullptr && i < lacks->size(); ++i)
    by_cause[(*lacks)[i].second.text()].push_back((*lacks)[i].first);
  std::vector<std::string> lines;
  lines.reserve(by_cause.size());
  for (const auto& [why, layers] : by_cause) lines.push_back(cat("the jail lacks ", join(layers, ", "), ": ", why));
  return lines;
}

int stats(const Options& options) {
  if (options.json && options.prometheus)
    throw Failure(Code::bad_request, "--json and --prometheus are two formats; give one");
  const Millis interval = duration(options.interval, "--interval").value_or(Millis(1000));
  if (interval < kShortestInterval)
    throw Failure(Code::bad_request, "--interval is at least " + format_duration(kShortestInterval));
  Client client = connect_if_running(options);
  client.set_timeout(kPatience);
  if (options.watch) {
    watch(client, options, interval);
  } else if (options.prometheus) {
    write_all(STDOUT_FILENO, prometheus_text(client.call("stats")), "the output");
  } else {
    options.json ? print_json(client.call("stats")) : print_stats(client.call("stats"));
  }
  return 0;
}

}  // namespace sandpool::cli
