// Converts between maps and typed messages. A message lists its fields once, in `fields(visitor)`.
#pragma once

#include <map>
#include <optional>

#include "core/units.h"
#include "protocol/value.h"

namespace sandpool::protocol {

using Strings = std::vector<std::string>;
using StringMap = std::map<std::string, std::string>;

class FieldReader;
template <class T>
concept Message = requires(T message, FieldReader& reader) {
  message.fields(reader);
};

// Each of these moves from `in`, and throws `bad_request` naming the field if the type is wrong.
// A std::string may be `str` or `bin`, and holds no NUL: these end up in paths, arguments and variables.
void read_field(Value& in, std::string_view name, bool& out);
void read_field(Value& in, std::string_view name, uint64_t& out);
void read_field(Value& in, std::string_view name, int64_t& out);
void read_field(Value& in, std::string_view name, Millis& out);
void read_field(Value& in, std::string_view name, std::string& out);
void read_field(Value& in, std::string_view name, Bytes& out);
void read_field(Value& in, std::string_view name, StringMap& out);
void read_field(Value& in, std::string_view name, Value& out);
template <Message T>
void read_field(Value& in, std::string_view name, T& out);
[[noreturn]] void wrong_type(const Value& in, std::string_view name, std::string_view expected);

template <class T>
void read_field(Value& in, std::string_view name, std::vector<T>& out) {
  auto* items = in.get_if<Array>();
  if (items == nullptr) wrong_type(in, name, "an array");
  const std::string item_name = std::string(name) + "[]";
  for (Value& item : *items) read_field(item, item_name, out.emplace_back());
}

template <class T>
void read_field(Value& in, std::string_view name, std::optional<T>& out) {
  read_field(in, name, out.emplace());
}

/// Requests refuse fields that they do not know. Results ignore them, so that a newer peer may add some.
enum class Unknown { refuse, ignore };

class FieldReader {
 public:
  explicit FieldReader(Map& map) : map_(map) { known_.reserve(16); }

  template <class T>
  void required(std::string_view name, T& out) {
    if (Value* in = find(name)) return read_field(*in, name, out);
    if (missing_.empty()) missing_ = name;
  }
  /// Nil counts as absent.
  template <class T>
  void optional(std::string_view name, T& out) {
    if (Value* in = find(name)) read_field(*in, name, out);
  }
  /// Like `optional`, but written as nil rather than left out.
  template <class T>
  void nullable(std::string_view name, std::optional<T>& out) {
    optional(name, out);
  }

  void finish(Unknown unknown) const;

 private:
  Value* find(std::string_view name);

  Map& map_;
  std::vector<std::string_view> known_;
  std::string_view missing_;
};

template <Message T>
T from_map(Map map, Unknown unknown = Unknown::refuse) {
  T message;
  FieldReader reader(map);
  message.fields(reader);
  reader.finish(unknown);
  return message;
}

/// A message that is only ever a part of a request sets `kUnknown`.
template <Message T>
void read_field(Value& in, std::string_view name, T& out) {
  auto* map = in.get_if<Map>();
  if (map == nullptr) wrong_type(in, name, "a map");
  Unknown unknown = Unknown::ignore;
  if constexpr (requires { T::kUnknown; }) unknown = T::kUnknown;
  out = from_map<T>(std::move(*map), unknown);
}

template <Message T>
T from_result(Value result) {
  T message;
  read_field(result, "result", message);
  return message;
}

template <Message T>
Map to_map(T message);

template <std::convertible_to<Value> T>
Value to_value(T plain) {
  return Value(std::move(plain));
}
Value to_value(Millis duration);
Value to_value(const StringMap& map);
template <Message T>
Value to_value(T message) {
  return to_map(std::move(message));
}
template <class T>
Value to_value(std::vector<T> items) {  // NOLINT(performance-unnecessary-value-param): most items are moved
  Array array;
  array.reserve(items.size());
  for (T& item : items) array.push_back(to_value(std::move(item)));
  return array;
}

struct FieldWriter {
  template <class T>
  void required(std::string_view name, T& in) {
    map.emplace_back(name, to_value(std::move(in)));
  }
  template <class T>
  void optional(std::string_view name, T& in) {
    required(name, in);
  }
  template <class T>
  void optional(std::string_view name, std::optional<T>& in) {
    if (in) required(name, *in);
  }
  template <class T>
  void nullable(std::string_view name, std::optional<T>& in) {
    map.emplace_back(name, in ? to_value(std::move(*in)) : Value());
  }

  Map map;
};

template <Message T>
Map to_map(T message) {
  FieldWriter writer;
  writer.map.reserve(8);
  message.fields(writer);
  return std::move(writer.map);
}

struct Empty {
  void fields(auto& /*visitor*/) {}
};

}  // namespace sandpool::protocol
