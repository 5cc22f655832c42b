// Turns an archive into records. The daemon leaves this to `sandpool-unpack`, as it parses zstd and tar.
#pragma once

#include "store/records.h"

namespace sandpool::store {

/// A frame that zstd skips, of 16 bytes: the hash of all that comes before it.
inline constexpr std::string_view kTrailerStart{"\x50\x2a\x4d\x18\x10\0\0\0", 8};

/// The last record is `end` or `error`. Returns whether it was `end`.
bool unpack(const ByteSource& from, const std::function<void(std::string_view record)>& to);

}  // namespace sandpool::store
