// Structured log lines on stderr, written by a thread of their own so that a stuck reader cannot stop the loop.
#pragma once

#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "core/text.h"

namespace sandpool::log {

struct Field {
  Field(std::string_view name, std::string_view text) : key(name), value(std::string(text)) {}
  template <std::integral T>
  Field(std::string_view name, T number) : key(name), value(static_cast<int64_t>(number)) {}

  std::string_view key;
  std::variant<std::string, int64_t> value;
};
using Fields = std::initializer_list<Field>;

/// One object with the fields of both, on one line. Their text is made printable.
std::string as_json(Fields first, std::span<const Field> rest);

/// Nothing is logged before this. `level` is debug, info, warning or error; `format` is text or json.
void start(std::string_view level, std::string_view format);
void set_level(std::string_view level);
/// Waits up to a second for what is queued to be written.
void flush();
/// Writes what is queued.
void stop();

void debug(std::string_view message, Fields fields = {});
void info(std::string_view message, Fields fields = {});
void warning(std::string_view message, Fields fields = {});
void error(std::string_view message, Fields fields = {});

}  // namespace sandpool::log
