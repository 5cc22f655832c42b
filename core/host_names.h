// The names of hosts, and patterns of them.
#pragma once

#include <string>

namespace sandpool {

inline constexpr std::string_view kAnyName = "*";

/// In lower case and with no last dot, or empty if it is not a host's name.
std::string host_name(std::string_view text);
/// `pattern` is a name, "*." and a name, or `kAnyName`. `name` may be a pattern too.
bool matches_name(std::string_view pattern, std::string_view name);

}  // namespace sandpool
