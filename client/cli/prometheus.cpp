#include "client/cli/prometheus.h"

#include "config/config.h"
#include "core/text.h"

namespace sandpool::cli {
namespace {

using protocol::Value;

std::string seconds(uint64_t microseconds) {
  return cat(microseconds / 1'000'000, ".", cat(1'000'000 + microseconds % 1'000'000).substr(1));
}

// No label needs escaping: each is a fixed word, or a template's name, which has only letters, digits, _, - and dots.
std::string backend_labels(const Value& stats) {
  return cat("backend=\"", stats["backend"].text(), "\",isolation=\"", stats["isolation"].text(), "\"");
}

class Exposition {
 public:
  explicit Exposition(const Value& stats) : stats_(stats) {}

  void of_daemon(std::string_view name, std::string_view help, std::string_view labels, const std::string& value) {
    declare(name, name.ends_with("_total") ? "counter" : "gauge", help);
    sample(name, labels, value);
  }

  void of_pools(std::string_view name, std::string_view help, std::string_view field) {
    declare(name, name.ends_with("_total") ? "counter" : "gauge", help);
    for (const Value& pool : stats_["pools"].items()) sample(name, label(pool), cat(pool[field].number()));
  }

  void machines() {
    declare("machines", "gauge", "Machines in each phase.");
    for (const Value& pool : stats_["pools"].items()) {
      for (const char* phase : {"spare", "starting", "warm", "leased", "stopping"})
        sample("machines", cat(label(pool), ",phase=\"", phase, "\""), cat(pool[phase].number()));
    }
    declare("template_info", "gauge", "Each template's back end.");
    for (const Value& pool : stats_["pools"].items())
      sample("template_info", cat(label(pool), ",", backend_labels(pool)), "1");
    declare("template_ready", "gauge", "Whether the template has been built.");
    for (const Value& pool : stats_["pools"].items())
      sample("template_ready", label(pool),
             pool["state"].text() == "ready" || pool["state"].text() == "asleep" ? "1" : "0");
    declare("template_forks", "gauge", "Whether the template's sandboxes come from a fork server.");
    for (const Value& pool : stats_["pools"].items())
      sample("template_forks", label(pool), pool["fork_server"]["in_use"] == Value(true) ? "1" : "0");
  }

  void layers() {
    declare("jail_layer", "gauge", "Whether the jail has this layer.");
    const auto* lacks = stats_["missing_layers"].get_if<protocol::Map>();
    for (const std::string_view layer : lacks != nullptr ? layer_names() : std::vector<std::string_view>())
      sample("jail_layer", cat("layer=\"", layer, "\""), stats_["missing_layers"][layer].is_nil() ? "1" : "0");
    declare("template_jail_layer", "gauge", "Whether this template's sandboxes have this layer.");
    for (const Value& pool : stats_["pools"].items()) {
      if (pool["missing_layers"].is_nil()) continue;
      for (const std::string_view layer : layer_names()) {
        const bool lacked = std::ranges::count(pool["missing_layers"].items(), Value(std::string(layer))) > 0;
        sample("template_jail_layer", cat(label(pool), ",layer=\"", layer, "\""), lacked ? "0" : "1");
      }
    }
  }

  void latency(std::string_view what, std::string_view help) {
    const std::string name = cat(what, "_seconds");
    declare(name, "summary", help);
    for (const Value& pool : stats_["pools"].items()) {
      const Value& times = pool[cat(what, "_us")];
      for (const auto& [quantile, field] : {std::pair("0.5", "p50"), {"0.9", "p90"}, {"0.99", "p99"}, {"1", "max"}}) {
        sample(name, cat(label(pool), ",quantile=\"", quantile, "\""),
               times[field].is_nil() ? "NaN" : seconds(times[field].number()));
      }
      sample(name + "_sum", label(pool), seconds(times["sum"].number()));
      sample(name + "_count", label(pool), cat(times["count"].number()));
    }
  }

  void of_ops(std::string_view name, std::string_view help, std::string_view field) {
    const auto* ops = stats_["requests"].get_if<protocol::Array>();
    if (ops == nullptr || ops->empty()) return;
    declare(name, "counter", help);
    for (const Value& op : *ops) {
      const uint64_t number = op[field].number();
      sample(name, cat("op=\"", op["op"].text(), "\""), field.ends_with("_us") ? seconds(number) : cat(number));
    }
  }

  const std::string& text() const { return text_; }

 private:
  static std::string label(const Value& pool) { return cat("template=\"", pool["template"].text(), "\""); }

  void declare(std::string_view name, std::string_view type, std::string_view help) {
    text_ += cat("# HELP sandpool_", name, " ", help, "\n# TYPE sandpool_", name, " ", type, "\n");
  }

  void sample(std::string_view name, std::string_view labels, std::string_view value) {
    text_ += cat("sandpool_", name, labels.empty() ? "" : cat("{", labels, "}"), " ", value, "\n");
  }

  const Value& stats_;
  std::string text_;
};

}  // namespace

std::string prometheus_text(const Value& stats) {
  Exposition out(stats);
  out.of_daemon("info", "The back end with the weakest isolation.", backend_labels(stats), "1");
  out.of_daemon("uptime_seconds", "Time since the daemon started.", "", seconds(stats["uptime_ms"].number() * 1000));
  out.of_daemon("connections", "Open connections.", "", cat(stats["connections"].number()));
  out.of_daemon("daemon_memory_bytes", "The daemon's private memory.", "", cat(stats["daemon_memory_bytes"].number()));
  out.of_daemon("network_sent_bytes_total", "What all sandboxes have sent.", "",
                cat(stats["network_sent_bytes"].number()));
  out.of_daemon("network_received_bytes_total", "What all sandboxes have received.", "",
                cat(stats["network_received_bytes"].number()));
  out.of_daemon("memory_budget_bytes", "The most memory for all machines together.", "",
                cat(stats["memory_budget_bytes"].number()));
  out.of_daemon("memory_free_bytes", "What is left of that for new sandboxes.", "",
                cat(stats["memory_free_bytes"].number()));
  out.of_daemon("disk_free_bytes", "Free space on the disk of the state folder.", "",
                cat(stats["disk_free_bytes"].number()));
  out.of_daemon("disk_full", "Whether that disk is full.", "", stats["disk_full"].flag() ? "1" : "0");
  for (const auto& [field, help] : {std::pair("checkpoints", "Checkpoints in the store."),
                                    {"sandboxes", "Sandboxes that are saved in the store."},
                                    {"bytes", "The space that counts against the store's quota."},
                                    {"base_bytes", "The space of the templates that checkpoints build on."},
                                    {"quota_bytes", "The store's quota."},
                                    {"memory_bytes", "Memory that holds unpacked checkpoints."}}) {
    out.of_daemon(cat("store_", field), help, "", cat(stats["store"][field].number()));
  }
  out.layers();
  out.machines();
  out.of_pools("warm_target", "The size that the reserve should have now.", "warm_target");
  out.of_pools("machines_max", "The most machines at once.", "max");
  out.of_pools("waiting", "Callers in the queue.", "waiting");
  out.of_pools("memory_bytes", "The machines' private memory.", "memory_bytes");
  out.of_pools("hits_total", "Acquires that found a warm sandbox.", "hits");
  out.of_pools("misses_total", "Acquires that did not.", "misses");
  out.of_pools("failures_total", "Failed builds, and machines that died before they were leased.", "failures");
  out.of_pools("frames_total", "Frames sent to guests.", "frames");
  out.of_pools("writes_total", "The writes that carried those frames.", "writes");
  out.of_pools("lane_bytes_total", "Bytes that went by the bulk lane, either way.", "lane_bytes");
  out.latency("acquire", "From a request to its sandbox.");
  out.latency("restore", "From the start of a machine to its agent's first answer.");
  out.latency("exec", "From a command's request to its end.");
  out.of_ops("requests_total", "Requests that have ended.", "count");
  out.of_ops("requests_failed_total", "Those that ended in an error, or lost their client.", "failed");
  out.of_ops("request_seconds_total", "The time from their arrival to their end.", "sum_us");
  return out.text();
}

}  // namespace sandpool::cli
