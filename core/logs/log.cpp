#include "core/logs/log.h"

#include <spdlog/async.h>
#include <spdlog/fmt/chrono.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <nlohmann/json.hpp>

#include "core/units.h"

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

std::string text_value(const std::string& text) {
  const bool bare = !text.empty() && text.find_first_of(" \"=\\") == std::string::npos && printable(text) == text;
  return bare ? text : nlohmann::json(printable(text)).dump();
}

std::string text_value(int64_t number) { return cat(number); }

std::string as_text(Fields first, Fields rest) {
  std::vector<std::string> pairs;
  for (const Fields fields : {first, rest}) {
    for (const Field& field : fields)
      pairs.push_back(
          cat(field.key, "=", std::visit([](const auto& value) { return text_value(value); }, field.value)));
  }
  return join(pairs, " ");
}

std::string utc_time() {
  const int64_t now_ms = wall_clock().count();
  return fmt::format("{:%FT%T}.{:03}Z", fmt::gmtime(static_cast<time_t>(now_ms / 1000)), now_ms % 1000);
}

void write(spdlog::level::level_enum level, std::string_view message, Fields fields) {
  const State& log = state();
  if (!log.logger || !log.logger->should_log(level)) return;
  const spdlog::string_view_t level_name = spdlog::level::to_string_view(level);
  const Fields head{{"time", utc_time()}, {"level", {level_name.data(), level_name.size()}}, {"msg", message}};
  const std::string line = log.json ? as_json(head, fields) : as_text(head, fields);
  log.logger->log(level, spdlog::string_view_t(line));
}

}  // namespace

std::string as_json(Fields first, std::span<const Field> rest) {
  nlohmann::ordered_json object;
  for (const std::span<const Field> fields : {std::span<const Field>(first), rest}) {
    for (const Field& field : fields) {
      auto& entry = object[std::string(field.key)];
      const auto* text = std::get_if<std::string>(&field.value);
      text != nullptr ? entry = printable(*text) : entry = std::get<int64_t>(field.value);
    }
  }
  return object.dump();
}

void start(std::string_view level, std::string_view format) {
  State& log = state();
  log.json = format == "json";
  log.writer = std::make_shared<spdlog::details::thread_pool>(kQueuedLines, 1);
  log.logger = std::make_shared<spdlog::async_logger>("sandpool", std::make_shared<spdlog::sinks::stderr_sink_mt>(),
                                                      log.writer, spdlog::async_overflow_policy::overrun_oldest);
  set_level(level);
  log.logger->set_pattern("%v");
}

void set_level(std::string_view level) { state().logger->set_level(spdlog::level::from_str(std::string(level))); }

void flush() {
  state().logger->flush();  // which is queued behind the last line
  for (const TimePoint since = Clock::now(); state().writer->queue_size() > 0 && elapsed(since) < Millis(1000);)
    std::this_thread::sleep_for(Millis(1));
}

void stop() {
  state().logger.reset();
  state().writer.reset();
}

void debug(std::string_view message, Fields fields) { write(spdlog::level::debug, message, fields); }
void info(std::string_view message, Fields fields) { write(spdlog::level::info, message, fields); }
void warning(std::string_view message, Fields fields) { write(spdlog::level::warn, message, fields); }
void error(std::string_view message, Fields fields) { write(spdlog::level::err, message, fields); }

}  // namespace sandpool::log
