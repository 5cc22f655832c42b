// Reads the host's folders one name at a time, so that no link is followed even while they change.
#pragma once

#include <sys/stat.h>

#include <functional>
#include <optional>
#include <vector>

#include "core/fd.h"

namespace sandpool::folders {

/// A plain file, a link or a folder, by its name in a folder that is open.
struct Found {
  int folder;
  std::string name;
  std::string path;
  struct stat status;
};
using Visit = std::function<void(const Found&)>;

/// Whether it has gone or become something else since it was listed. Any other error is thrown.
bool has_changed(int result, const std::string& path);

/// By name, and with `prefix` before each path. Throws `too_large` if that has too many folders.
std::vector<Found> list(const Fd& folder, const std::string& prefix);
/// All that is in `folder`, at any depth.
void walk(const Fd& folder, const std::string& prefix, const Visit& visit);

// These give nothing if the path is missing, is of another kind, or has a link anywhere in it.
Fd open_folder(const Fd& folder, std::string_view path);
std::optional<std::string> read_file(const Fd& folder, std::string_view path);
/// Likewise for a path that may have links. It is empty if there is no such file.
std::string read_named_file(const std::string& path);

/// Where it is now, with no links.
std::string path_of(const Fd& folder);

}  // namespace sandpool::folders
