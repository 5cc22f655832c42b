#include "protocol/value.h"

#include <array>

#include "core/error.h"
#include "core/text.h"

namespace sandpool::protocol {
namespace {

template <class T>
const T& expect(const Value& value, std::string_view kind) {
  if (const T* held = value.get_if<T>()) return *held;
  throw Failure(Code::bad_request, cat("expected ", kind, ", not ", value.kind()));
}

}  // namespace

Value::Value() = default;
Value::Value(const Value& other) = default;
Value::Value(Value&& other) noexcept = default;
Value& Value::operator=(const Value& other) = default;
Value& Value::operator=(Value&& other) noexcept = default;
Value::~Value() = default;

Value::Value(bool flag) : storage_(flag) {}
Value::Value(uint64_t number) : storage_(number) {}
Value::Value(int64_t number) : storage_(number) {
  if (number >= 0) storage_ = static_cast<uint64_t>(number);
}
Value::Value(double number) : storage_(number) {}
Value::Value(std::string text) : storage_(std::move(text)) {}
Value::Value(std::string_view text) : storage_(std::string(text)) {}
Value::Value(const char* text) : storage_(std::string(text)) {}
Value::Value(Bytes bytes) : storage_(std::move(bytes)) {}
Value::Value(Array items) : storage_(std::move(items)) {}
Value::Value(Map entries) : storage_(std::move(entries)) {}

std::string_view Value::kind() const {
  constexpr std::array<std::string_view, std::variant_size_v<Storage>> kKinds{
      "nil", "a boolean", "an integer", "a negative integer", "a float", "a string", "bytes", "an array", "a map"};
  return kKinds.at(storage_.index());
}

std::string* Value::text_if() {
  if (auto* bytes = get_if<Bytes>()) return &bytes->data;
  return get_if<std::string>();
}

bool Value::flag() const { return expect<bool>(*this, "a boolean"); }
uint64_t Value::number() const { return expect<uint64_t>(*this, "an unsigned integer"); }
const Array& Value::items() const { return expect<Array>(*this, "an array"); }
const Map& Value::entries() const { return expect<Map>(*this, "a map"); }

const std::string& Value::text() const {
  if (const auto* bytes = get_if<Bytes>()) return bytes->data;
  return expect<std::string>(*this, "a string");
}

const Value& Value::operator[](std::string_view key) const {
  static const Value nil;
  if (const Map* map = get_if<Map>()) {
    for (const auto& entry : *map) {
      if (entry.first == key) return entry.second;
    }
  }
  return nil;
}

bool Value::operator==(const Value& other) const { return storage_ == other.storage_; }

size_t footprint(const Value& value) {
  size_t bytes = sizeof value;
  if (value.get_if<std::string>() != nullptr || value.get_if<Bytes>() != nullptr) bytes += value.text().size();
  if (const auto* map = value.get_if<Map>()) bytes += footprint(*map);
  if (const auto* items = value.get_if<Array>()) {
    for (const Value& item : *items) bytes += footprint(item);
  }
  return bytes;
}

size_t footprint(const Map& map) {
  size_t bytes = 0;
  for (const auto& [key, value] : map) bytes += sizeof(Map::value_type) + key.size() + footprint(value);
  return bytes;
}

Value take(Map& map, std::string_view key) {
  for (auto entry = map.begin(); entry != map.end(); ++entry) {
    if (entry->first != key) continue;
    Value value = std::move(entry->second);
    map.erase(entry);
    return value;
  }
  return {};
}

}  // namespace sandpool::protocol
