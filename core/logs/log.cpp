#include "core/logs/log.h"

#include <spdlog/async.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <nlohmann/json.hpp>

namespace sandpool::log {
namespace {

constexpr size_t kQueuedLines = 4096;  // the oldest are dropped beyond this

struct State {
  std::shared_ptr<spdlog::details::thread_pool> writer;
  std::shared_ptr<spdlog::logger> logger;
  bool json = false;
};

State& state() {
  static State instance;
  return instance;
}

std::string json_string(std::string_view text) { return nlohmann::json(printable(text)).dump(); }

std::string text_value(std::string_view text) {
  const bool bare = !text.empty() && text.find_first_of(" \"=\\") == std::string_view::npos && printable(text) == text;
  return bare ? std::string(text) : json_string(text);
}

void write(spdlog::level::level_enum level, std::string_view message, Fields fields) {
  const State& log = state();
  if (!log.logger || !log.logger->should_log(level)) return;
  std::string line = log.json ? json_string(message) : text_value(message);
  for (const Field& field : fields) {
    line += log.json ? as_json(field) : cat(" ", field.key, "=", text_value(field.value));
  }
  log.logger->log(level, spdlog::string_view_t(line));
}

}  // namespace

std::string as_json(const Field& field) {
  return cat(",\"", field.key, "\":", field.numeric ? field.value : json_string(field.value));
}

void start(std::string_view level, std::string_view format) {
  State& log = state();
  log.json = format == "json";
  log.writer = std::make_shared<spdlog::details::thread_pool>(kQueuedLines, 1);
  log.logger = std::make_shared<spdlog::async_logger>("sandpool", std::make_shared<spdlog::sinks::stderr_sink_mt>(),
                                                      log.writer, spdlog::async_overflow_policy::overrun_oldest);
  set_level(level);
  log.logger->set_pattern(
      log.json ? R"({"time":"%Y-%m-%dT%T.%eZ","level":"%l","msg":%v})" : "time=%Y-%m-%dT%T.%eZ level=%l msg=%v",
      spdlog::pattern_time_type::utc);
}

void set_level(std::string_view level) { state().logger->set_level(spdlog::level::from_str(std::string(level))); }

void stop() {
  state().logger.reset();
  state().writer.reset();
}

void debug(std::string_view message, Fields fields) { write(spdlog::level::debug, message, fields); }
void info(std::string_view message, Fields fields) { write(spdlog::level::info, message, fields); }
void warning(std::string_view message, Fields fields) { write(spdlog::level::warn, message, fields); }
void error(std::string_view message, Fields fields) { write(spdlog::level::err, message, fields); }

}  // namespace sandpool::log
