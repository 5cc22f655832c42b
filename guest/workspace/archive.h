// Unpacks the tar archive on stdin.
#pragma once

#include <functional>
#include <string>

namespace sandpool::guest::workspace {

/// Into `folder`, which ends with a slash. `on_entry` hears of each path, also of one that is left out as it is a
/// device. Throws Failure.
void unpack_into(const std::string& folder, const std::function<void(const std::string& path)>& on_entry = {});

}  // namespace sandpool::guest::workspace
