#include "core/url_paths.h"

#include <algorithm>
#include <charconv>

#include "core/text.h"

namespace sandpool {
namespace {

constexpr int kMostDecodings = 4;

/// A '%' that starts no escape stays.
std::string percent_decoded(std::string_view text) {
  std::string decoded;
  while (!text.empty()) {
    uint8_t byte = 0;
    const bool is_escape = text.size() >= 3 && text[0] == '%' &&
                           std::from_chars(text.data() + 1, text.data() + 3, byte, 16).ptr == text.data() + 3;
    decoded += is_escape ? static_cast<char>(byte) : text[0];
    text.remove_prefix(is_escape ? 3 : 1);
  }
  return decoded;
}

/// Some servers drop what follows one of these marks, or the spaces and dots at a name's end.
bool is_only_dots(std::string_view segment) {
  segment = segment.substr(0, segment.find_first_of(";?#"));
  return segment.find('.') != std::string_view::npos && segment.find_first_not_of(". +") == std::string_view::npos;
}

}  // namespace

bool is_plain_path(std::string_view path) {
  if (!path.starts_with('/') || path.find("//") != std::string_view::npos) return false;
  std::string text(path);
  for (int round = 0; round < kMostDecodings; ++round) {
    const bool has_odd_bytes = std::ranges::any_of(text, [](unsigned char byte) { return byte < ' ' || byte == '\\'; });
    if (has_odd_bytes || !is_utf8(text) || in_lower_case(text).find("%u") != std::string::npos ||
        std::ranges::any_of(split(text, '/'), is_only_dots))
      return false;
    std::string decoded = percent_decoded(text);
    if (decoded == text) return true;
    text = std::move(decoded);
  }
  return false;
}

}  // namespace sandpool
