#include "core/host_names.h"

#include <algorithm>

#include "core/text.h"

namespace sandpool {

std::string host_name(std::string_view text) {
  constexpr size_t kLongestName = 253;
  constexpr size_t kLongestLabel = 63;
  const std::string name = in_lower_case(text.ends_with('.') ? text.substr(0, text.size() - 1) : text);
  const auto is_label = [](std::string_view label) {
    return !label.empty() && label.size() <= kLongestLabel &&
           label.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_") == std::string_view::npos;
  };
  return name.size() <= kLongestName && std::ranges::all_of(split(name, '.'), is_label) ? name : "";
}

bool matches_name(std::string_view pattern, std::string_view name) {
  return pattern.starts_with('*') ? name.ends_with(pattern.substr(1)) : pattern == name;
}

}  // namespace sandpool
