#include "core/text.h"

#include <algorithm>
#include <cstdint>
#include <numeric>

namespace sandpool {
namespace {

constexpr size_t kLongestQuote = 200;

/// The length of the valid UTF-8 sequence that `text` starts with, or 0.
size_t sequence_length(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return 1;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  const size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  if (text.size() < length) return 0;
  uint32_t point = lead & (0xffU >> (length + 1));
  for (size_t i = 1; i < length; ++i) {
    const auto byte = static_cast<uint8_t>(text[i]);
    if ((byte & 0xc0) != 0x80) return 0;
    point = point << 6 | (byte & 0x3f);
  }
  const bool overlong = (length == 3 && point < 0x800) || (length == 4 && point < 0x10000);
  const bool surrogate = point >= 0xd800 && point <= 0xdfff;
  return overlong || surrogate || point > 0x10ffff ? 0 : length;
}

bool is_control(std::string_view sequence) {
  const auto lead = static_cast<uint8_t>(sequence[0]);
  // Unicode's line separators, and the marks that make a terminal show the rest of a line backwards.
  const std::string_view three = sequence.substr(0, 3);
  if ((three >= "\xe2\x80\xa8" && three <= "\xe2\x80\xae") || (three >= "\xe2\x81\xa6" && three <= "\xe2\x81\xa9"))
    return true;
  return lead < 0x20 || lead == 0x7f || (lead == 0xc2 && static_cast<uint8_t>(sequence[1]) < 0xa0);
}

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const size_t length = sequence_length(text);
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const size_t length = sequence_length(text);
    if (length == 0 || is_control(text)) {
      out += text[0] == '\n' ? "\\n" : "\\x" + hex(text.substr(0, 1));
      text.remove_prefix(1);
    } else {
      out += text.substr(0, length);
      text.remove_prefix(length);
    }
  }
  return out;
}

std::string quote(std::string_view text) {
  return cat("'", printable(text.substr(0, kLongestQuote)), text.size() > kLongestQuote ? "...'" : "'");
}

std::string hex(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string out;
  out.reserve(bytes.size() * 2);
  for (const char byte : bytes) {
    out += kDigits[static_cast<uint8_t>(byte) >> 4];
    out += kDigits[static_cast<uint8_t>(byte) & 15];
  }
  return out;
}

std::string in_lower_case(std::string_view text) {
  std::string changed(text);
  for (char& letter : changed) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return changed;
}

std::string in_upper_case(std::string_view text) {
  std::string changed(text);
  for (char& letter : changed) letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  return changed;
}

std::string_view trim(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1);
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t at = text.find(separator); at != std::string_view::npos; at = text.find(separator)) {
    parts.push_back(text.substr(0, at));
    text.remove_prefix(at + 1);
  }
  parts.push_back(text);
  return parts;
}

std::string suggest(std::string_view wrong, const std::vector<std::string_view>& known) {
  if (known.empty()) return "none is accepted here";
  wrong = wrong.substr(0, 64);
  std::string_view best;
  size_t least = 2 * (std::min<size_t>(wrong.size() / 2, 3) + 1);
  for (const std::string_view name : known) {
    const bool abbreviated = wrong.size() >= 3 && (name.starts_with(wrong) || wrong.starts_with(name));
    // In halves of an edit, so that a name that is one edit away comes before an abbreviation.
    const size_t edits = std::ranges::is_permutation(wrong, name) ? 2 : 2 * edit_distance(wrong, name);
    const size_t distance = abbreviated ? std::min<size_t>(edits, 3) : edits;
    if (distance < least) {
      least = distance;
      best = name;
    }
  }
  return best.empty() ? cat("choose from ", join(known, ", ")) : cat("did you mean '", best, "'?");
}

}  // namespace sandpool
