// A MessagePack value that owns its contents.
#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace sandpool::protocol {

/// Always sent as `bin`. A std::string is sent as `str`, or as `bin` if it is not UTF-8.
struct Bytes {
  std::string data;
  bool operator==(const Bytes&) const = default;
};

class Value;
using Array = std::vector<Value>;
using Map = std::vector<std::pair<std::string, Value>>;

class Value {
 public:
  /// An integer is a uint64_t unless it is negative.
  using Storage = std::variant<std::monostate, bool, uint64_t, int64_t, double, std::string, Bytes, Array, Map>;

  // These are defined out of line, because every file would otherwise compile the variant's copies and moves.
  Value();
  Value(const Value& other);
  Value(Value&& other) noexcept;
  Value& operator=(const Value& other);
  Value& operator=(Value&& other) noexcept;
  ~Value();

  Value(bool flag);
  Value(uint64_t number);
  Value(int64_t number);
  template <std::integral T>
  Value(T number) : Value(static_cast<std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>>(number)) {}
  Value(double number);
  Value(std::string text);
  Value(std::string_view text);
  Value(const char* text);
  Value(Bytes bytes);
  Value(Array items);
  Value(Map entries);

  const Storage& storage() const { return storage_; }
  bool is_nil() const { return storage_.index() == 0; }
  /// For error messages: "a string", "a map".
  std::string_view kind() const;

  /// Null if the value has another type.
  template <class T>
  T* get_if() {
    return std::get_if<T>(&storage_);
  }
  template <class T>
  const T* get_if() const {
    return std::get_if<T>(&storage_);
  }
  /// The contents of a `str` or a `bin`, or null.
  std::string* text_if();

  // These throw Failure if the value has another type.
  bool flag() const;
  uint64_t number() const;
  const std::string& text() const;
  const Array& items() const;
  const Map& entries() const;

  /// A map's entry, or nil.
  const Value& operator[](std::string_view key) const;
  bool operator==(const Value& other) const;

 private:
  Storage storage_;
};

/// Roughly the memory that it takes, which for small elements is far more than their size on the wire.
size_t footprint(const Value& value);
size_t footprint(const Map& map);

/// Removes an entry and returns it; nil if there is none.
Value take(Map& map, std::string_view key);

}  // namespace sandpool::protocol
