// Small helpers that both suites use.
#pragma once

#if __has_include(<catch2/catch_all.hpp>)
#include <catch2/catch_all.hpp>
#else
#include <catch2/catch.hpp>
#endif
#include <cstring>
#include <functional>
#include <random>

#include "core/error.h"
#include "core/text.h"

namespace sandpool::testing {

using Catch::Matchers::EndsWith;
using Catch::Matchers::Equals;
using Catch::Matchers::StartsWith;
#if CATCH_VERSION_MAJOR >= 3
using Catch::Approx;
// NOLINTNEXTLINE(readability-identifier-naming): its name in version 2
inline auto Contains(const std::string& part) { return Catch::Matchers::ContainsSubstring(part); }
#else
using Catch::Matchers::Contains;
#endif

/// The error that `action` throws. The test fails if it throws none.
inline Error error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Failure& failure) {
    return failure.error();
  }
  FAIL("it succeeded");
  return {};
}

/// "code: message", for matching both at once.
inline std::string refusal(const std::function<void()>& action) {
  const Error error = error_of(action);
  return cat(code_name(error.code), ": ", error.message);
}

class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}
  /// From 0 to `count` - 1.
  size_t below(size_t count) { return engine_() % count; }

  std::string bytes(size_t size) {
    std::string data(size + sizeof(uint64_t), '\0');
    for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
      const uint64_t word = engine_();
      std::memcpy(&data[at], &word, sizeof word);
    }
    data.resize(size);
    return data;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace sandpool::testing

template <>
struct Catch::StringMaker<sandpool::Code> {
  static std::string convert(sandpool::Code code) { return std::string(sandpool::code_name(code)); }
};
