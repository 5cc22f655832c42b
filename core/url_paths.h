// Which paths of URLs mean the same to every server.
#pragma once

#include <string_view>

namespace sandpool {

/// Whether no server could take it for a path outside the folders that it starts with, however often that decodes it.
bool is_plain_path(std::string_view path);

}  // namespace sandpool
