// Numbers from the small files of /proc and /sys, without allocating.
#pragma once

#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "core/fd.h"

namespace sandpool::guest {

/// The number after each name, all from one reading of the file.
template <class... Names>
auto counters(const Fd& file, Names... names) {
  std::array<char, 4096> text;
  const ssize_t got = pread(file.get(), text.data(), text.size() - 1, 0);
  text.at(got > 0 ? got : 0) = '\0';
  const auto after = [&](const char* name) -> std::optional<uint64_t> {
    const char* found = got > 0 ? std::strstr(text.data(), name) : nullptr;
    if (found == nullptr) return {};
    return std::strtoull(found + std::strlen(name), nullptr, 10);
  };
  return std::array{after(names)...};
}

inline std::optional<uint64_t> counter(const Fd& file, const char* name = "") { return counters(file, name)[0]; }

}  // namespace sandpool::guest
