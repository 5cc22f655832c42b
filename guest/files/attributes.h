// The extended attributes that a file's user may set. Their names are given without "user.".
#pragma once

#include "core/fd.h"
#include "protocol/fields.h"

namespace sandpool::guest {

/// Those that are text, up to `kLargestAttributes`. Nothing if there are none.
std::optional<protocol::StringMap> attributes_of(const std::string& path);
/// `path` is for the error.
void set_attributes(const Fd& file, const protocol::StringMap& attributes, const std::string& path);

}  // namespace sandpool::guest
