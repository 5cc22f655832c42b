// Values to and from MessagePack, with limits on what untrusted bytes may cost.
#pragma once

#include "protocol/value.h"

namespace sandpool::protocol {

inline constexpr size_t kMaxDepth = 16;
/// A one-byte element takes some forty bytes in memory, so the count needs a limit of its own.
inline constexpr size_t kMaxElements = 131072;

void encode(const Value& value, std::string& out);
void encode(const Map& map, std::string& out);

/// Decodes exactly one map with string keys, or throws Failure. Memory grows only with the bytes that are there.
Map decode(std::string_view bytes, size_t max_elements = kMaxElements);

}  // namespace sandpool::protocol
