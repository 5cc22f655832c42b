// Small helpers that both suites use.
#pragma once

#include <catch2/catch.hpp>
#include <cstring>
#include <functional>
#include <random>

#include "core/error.h"
#include "core/text.h"

namespace sandpool::testing {

using Catch::Matchers::Contains;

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
