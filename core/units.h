// Time and size: the types, and the forms that people write and read.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace sandpool {

using Clock = std::chrono::steady_clock;
using TimePoint = Clock::time_point;
using Millis = std::chrono::milliseconds;

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;
inline constexpr size_t kGiB = 1024 * kMiB;
inline constexpr size_t kPageSize = 4096;

/// The longest duration accepted anywhere. It keeps all clock arithmetic far from overflow.
inline constexpr Millis kLongestDuration = std::chrono::hours(24 * 365);

inline Millis elapsed(TimePoint from, TimePoint to = Clock::now()) {
  return std::chrono::duration_cast<Millis>(to - from);
}

/// Since 1970, for times that outlast the daemon.
inline Millis wall_clock() {
  return std::chrono::duration_cast<Millis>(std::chrono::system_clock::now().time_since_epoch());
}

/// "512M", "512MB", "512 MiB", "1.5g": every unit is a power of 1024.
std::optional<uint64_t> parse_size(std::string_view text);
/// "250ms", "30s", "1.5m", "2h", "1d", or "0".
std::optional<Millis> parse_duration(std::string_view text);

std::string format_size(uint64_t bytes);
std::string format_duration(Millis duration);

}  // namespace sandpool
