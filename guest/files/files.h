// File helpers that several parts of the agent use.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace sandpool::guest {

/// The first `limit` names in a folder, in byte order, that come after `start_after`.
std::vector<std::string> sorted_names(const std::string& folder, const std::string& start_after = "",
                                      size_t limit = 4096);

/// Throws `bad_request` for anything but permission bits.
std::optional<mode_t> checked_mode(std::optional<uint64_t> mode);

/// Empty if `path` is not a symbolic link.
std::string link_target(const std::string& path);

}  // namespace sandpool::guest
