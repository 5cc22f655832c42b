// The head of an HTTP request or response, of any version.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "core/text.h"
#include "core/units.h"

namespace sandpool::network::proxy {

inline constexpr size_t kLargestHead = 128 * kKiB;

struct Header {
  std::string name;
  std::string value;
  bool has_secret = false;

  bool is(std::string_view lower_case_name) const {
    return name.size() == lower_case_name.size() && in_lower_case(name) == lower_case_name;
  }
};

/// The names that its methods take are in lower case.
struct Headers : std::vector<Header> {
  /// Of all that have this name, joined with commas.
  std::optional<std::string> value_of(std::string_view name) const {
    std::optional<std::string> joined;
    for (const Header& header : *this) {
      if (header.is(name)) joined = joined ? cat(*joined, ",", header.value) : header.value;
    }
    return joined;
  }
  void remove(std::string_view name) {
    std::erase_if(*this, [&](const Header& header) { return header.is(name); });
  }
  void set(const std::string& name, std::string value) {
    remove(name);
    push_back({name, std::move(value)});
  }
};

/// An answer of the proxy's own.
struct Refusal {
  unsigned status = 0;
  std::string text;
};

}  // namespace sandpool::network::proxy
