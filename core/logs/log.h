// Structured log lines on stderr, written by a thread of their own so that a stuck reader cannot stop the loop.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "core/text.h"

namespace sandpool::log {

struct Field {
  Field(std::string_view name, std::string_view text) : key(name), value(text) {}
  template <std::integral T>
  Field(std::string_view name, T number) : key(name), value(cat(number)), numeric(true) {}

  std::string_view key;
  std::string value;
  bool numeric = false;
};
using Fields = std::initializer_list<Field>;

/// With a comma before it, and its text made printable.
std::string as_json(const Field& field);

/// Nothing is logged before this. `level` is debug, info, warning or error; `format` is text or json.
void start(std::string_view level, std::string_view format);
void set_level(std::string_view level);
/// Writes what is queued.
void stop();

void debug(std::string_view message, Fields fields = {});
void info(std::string_view message, Fields fields = {});
void warning(std::string_view message, Fields fields = {});
void error(std::string_view message, Fields fields = {});

}  // namespace sandpool::log
