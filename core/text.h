// Building messages, and making untrusted text safe to show in them.
#pragma once

#include <concepts>
#include <string>
#include <string_view>
#include <vector>

namespace sandpool {

inline void append_to(std::string& out, std::string_view text) { out += text; }
template <std::integral T>
void append_to(std::string& out, T number) {
  out += std::to_string(number);
}

/// Joins strings and integers.
template <class... Parts>
std::string cat(const Parts&... parts) {
  std::string out;
  (append_to(out, parts), ...);
  return out;
}

bool is_utf8(std::string_view text);
/// Writes control characters and invalid UTF-8 as \xNN, so that the text cannot drive a terminal or forge a log line.
std::string printable(std::string_view text);
/// Printable, in quotes, and cut short if long: for naming a bad value in an error.
std::string quote(std::string_view text);
std::string hex(std::string_view bytes);
// These change only ASCII letters.
std::string in_lower_case(std::string_view text);
std::string in_upper_case(std::string_view text);
std::string_view trim(std::string_view text);
std::vector<std::string_view> split(std::string_view text, char separator);

template <class Range>
std::string join(const Range& parts, std::string_view separator) {
  std::string out;
  std::string_view next;
  for (const auto& part : parts) {
    out.append(next).append(part);
    next = separator;
  }
  return out;
}

/// The remedy for a misspelt name: "did you mean 'argv'?", or the whole list if nothing is close.
std::string suggest(std::string_view wrong, const std::vector<std::string_view>& known);

}  // namespace sandpool
