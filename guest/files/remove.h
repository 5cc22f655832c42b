// Removing a folder with all that it holds.
#pragma once

#include <string>

namespace sandpool::guest {

/// `path` is a folder and no mount point. Follows no link and enters no other file system. Depth costs neither stack
/// nor descriptors. Throws Failure.
void remove_tree(const std::string& path);

}  // namespace sandpool::guest
