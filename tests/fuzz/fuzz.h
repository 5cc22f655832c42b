// What the fuzz targets share. An exception that leaves a target is a finding too.
#pragma once

#include <functional>
#include <optional>

#include "core/error.h"
#include "core/text.h"
#include "protocol/fields.h"

#define INSIST(condition) ((condition) ? void() : ::sandpool::fuzz::report(#condition, __FILE__, __LINE__))

namespace sandpool::fuzz {

[[noreturn]] void report(const char* condition, const char* file, int line);

/// The fuzzer's bytes as choices. Beyond their end, every choice is 0.
class Input {
 public:
  explicit Input(std::string_view bytes) : bytes_(bytes) {}

  bool empty() const { return bytes_.empty(); }
  /// From 0 to `count` - 1, for a `count` up to 256.
  size_t below(size_t count);
  bool flag() { return below(2) == 1; }
  /// Up to `most`, and often a power of two or next to one.
  uint64_t amount(uint64_t most = UINT64_MAX);
  std::string_view take(size_t size);
  /// Up to 255 bytes, after their count.
  std::string_view text() { return take(below(256)); }
  std::string_view rest() { return take(bytes_.size()); }

 private:
  std::string_view bytes_;
};

// Each target defines these two.
void run(Input in);
/// Inputs to start from. They are written to the folder that SANDPOOL_FUZZ_SEEDS names.
std::vector<std::string> seeds();

/// Lets any exception but a Failure pass.
std::optional<Error> failure_of(const std::function<void()>& action);
std::string encoded(const protocol::Map& map);
/// Whether the text could be written to a terminal or a log.
bool is_tame(std::string_view text);

/// Counts from its making.
class HeapGrowth {
 public:
  HeapGrowth();
  size_t bytes() const;

 private:
  size_t before_;
};

/// The type is erased, so that each type costs the compiler little.
struct MessageType {
  protocol::Map (*rebuild)(protocol::Map, protocol::Unknown);
  protocol::Map (*blank)();

  /// Either it is refused as a `bad_request`, or it comes to something that parses as itself.
  void check(const protocol::Map& map, protocol::Unknown unknown) const;
};

template <protocol::Message T>
constexpr MessageType kType{[](protocol::Map map, protocol::Unknown unknown) {
                              return protocol::to_map(protocol::from_map<T>(std::move(map), unknown));
                            },
                            [] { return protocol::to_map(T{}); }};

}  // namespace sandpool::fuzz
