#include "protocol/fields.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"

namespace sandpool::protocol {
namespace {

[[noreturn]] void refuse(std::string message) { throw Failure(Code::bad_request, std::move(message)); }

void refuse_nul(std::string_view text, std::string_view name) {
  if (text.find('\0') != std::string_view::npos) refuse(cat("field ", quote(name), " must not contain a NUL byte"));
}

}  // namespace

void wrong_type(const Value& in, std::string_view name, std::string_view expected) {
  refuse(cat("field ", quote(name), " must be ", expected, ", not ", in.kind()));
}

void read_field(Value& in, std::string_view name, bool& out) {
  if (in.get_if<bool>() == nullptr) wrong_type(in, name, "a boolean");
  out = in.flag();
}

void read_field(Value& in, std::string_view name, uint64_t& out) {
  if (in.get_if<uint64_t>() == nullptr) wrong_type(in, name, "an unsigned integer");
  out = in.number();
}

void read_field(Value& in, std::string_view name, int64_t& out) {
  if (const auto* negative = in.get_if<int64_t>()) {
    out = *negative;
    return;
  }
  if (in.get_if<uint64_t>() == nullptr || in.number() > INT64_MAX) wrong_type(in, name, "a signed 64-bit integer");
  out = static_cast<int64_t>(in.number());
}

void read_field(Value& in, std::string_view name, Millis& out) {
  uint64_t count = 0;
  read_field(in, name, count);
  if (count > static_cast<uint64_t>(kLongestDuration.count())) {
    refuse(cat("field ", quote(name), " is ", count, "; the most is ", kLongestDuration.count(), " (365 days)"));
  }
  out = Millis(count);
}

void read_field(Value& in, std::string_view name, std::string& out) {
  std::string* text = in.text_if();
  if (text == nullptr) wrong_type(in, name, "a string");
  refuse_nul(*text, name);
  out = std::move(*text);
}

void read_field(Value& in, std::string_view name, Bytes& out) {
  std::string* text = in.text_if();
  if (text == nullptr) wrong_type(in, name, "bytes or a string");
  out.data = std::move(*text);
}

void read_field(Value& in, std::string_view name, StringMap& out) {
  auto* map = in.get_if<Map>();
  if (map == nullptr) wrong_type(in, name, "a map of strings");
  for (auto& [key, value] : *map) {
    refuse_nul(key, name);
    read_field(value, cat(name, ".", key), out[key]);
  }
}

void read_field(Value& in, std::string_view /*name*/, Value& out) { out = std::move(in); }

Value* FieldReader::find(std::string_view name) {
  known_.push_back(name);
  Value* found = nullptr;
  for (auto& [key, value] : map_) {
    if (key != name) continue;
    if (found != nullptr) refuse(cat("field ", quote(name), " is given twice"));
    found = &value;
  }
  return found == nullptr || found->is_nil() ? nullptr : found;
}

void FieldReader::finish(Unknown unknown) const {
  // A misspelt field is both unknown and missing, and the first is the better hint.
  for (const auto& entry : map_) {
    if (unknown == Unknown::refuse && std::ranges::find(known_, entry.first) == known_.end()) {
      refuse(cat("unknown field ", quote(entry.first), "; ", suggest(entry.first, known_)));
    }
  }
  if (!missing_.empty()) refuse(cat("field ", quote(missing_), " is required"));
}

Value to_value(Millis duration) { return std::max<int64_t>(duration.count(), 0); }
Value to_value(const StringMap& map) { return Map(map.begin(), map.end()); }

}  // namespace sandpool::protocol
