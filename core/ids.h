// Unguessable ids, and who owns the things that they name.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace sandpool {

/// From the kernel's generator.
std::string random_bytes(size_t count);

/// "sb-" and 96 random bits in hex. It is also a valid host name.
std::string new_sandbox_id();
bool is_sandbox_id(std::string_view text);
/// The "sb-" is required, or a name such as "db" would come to mean another sandbox once its own had ended.
bool is_start_of_id(std::string_view text);
/// Whether it has 1 to 64 letters, digits, '_', '-' or '.', starts with a letter or a digit, and not with "sb-".
bool is_sandbox_name(std::string_view text);
/// Likewise, after "cp-".
std::string new_checkpoint_id();

struct Owner {
  uint32_t uid = 0;
  std::string tenant;
  auto operator<=>(const Owner&) const = default;  // NOLINT(modernize-use-nullptr): it takes the 0 of <=> for a pointer
};

}  // namespace sandpool
