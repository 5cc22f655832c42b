#include "core/units.h"

#include <cctype>
#include <charconv>
#include <cmath>
#include <initializer_list>

#include "core/text.h"

namespace sandpool {
namespace {

struct Unit {
  std::string_view spellings;
  uint64_t factor;
};

std::optional<uint64_t> parse_quantity(std::string_view text, std::initializer_list<Unit> units, uint64_t most) {
  text = trim(text);
  if (text == "0") return 0;
  if (text.empty() || std::isdigit(static_cast<unsigned char>(text[0])) == 0) return {};
  double number = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), number, std::chars_format::fixed);
  if (parsed.ec != std::errc()) return {};
  const std::string suffix = in_lower_case(trim(text.substr(parsed.ptr - text.data())));
  for (const Unit& unit : units) {
    for (const std::string_view spelling : split(unit.spellings, ' ')) {
      const double total = number * static_cast<double>(unit.factor);
      if (spelling == suffix && total <= static_cast<double>(most)) return std::llround(total);
    }
  }
  return {};
}

/// In the largest of `units` that fits, with one decimal where it says something.
std::string format_quantity(uint64_t amount, std::initializer_list<Unit> units) {
  Unit chosen = *units.begin();
  for (const Unit& unit : units) {
    if (amount >= unit.factor) chosen = unit;
  }
  const auto tenths = std::llround(static_cast<double>(amount) * 10 / static_cast<double>(chosen.factor));
  return cat(tenths / 10, tenths % 10 != 0 ? cat(".", tenths % 10) : "", chosen.spellings);
}

}  // namespace

std::optional<uint64_t> parse_size(std::string_view text) {
  return parse_quantity(
      text,
      {{"b", 1}, {"k kb ki kib", kKiB}, {"m mb mi mib", kMiB}, {"g gb gi gib", kGiB}, {"t tb ti tib", kGiB * 1024}},
      uint64_t{1} << 52);
}

std::optional<Millis> parse_duration(std::string_view text) {
  const auto count =
      parse_quantity(text, {{"ms", 1}, {"s sec", 1000}, {"m min", 60'000}, {"h", 3'600'000}, {"d", 86'400'000}},
                     kLongestDuration.count());
  if (!count) return {};
  return Millis(*count);
}

std::string format_size(uint64_t bytes) {
  return format_quantity(bytes, {{" B", 1}, {" KiB", kKiB}, {" MiB", kMiB}, {" GiB", kGiB}});
}

std::string format_duration(Millis duration) {
  return format_quantity(duration.count() < 0 ? 0 : duration.count(),
                         {{"ms", 1}, {"s", 1000}, {"m", 60'000}, {"h", 3'600'000}, {"d", 86'400'000}});
}

}  // namespace sandpool
