// Tar archives with whatever entries a test likes.
#pragma once

#include <sys/stat.h>

#include <map>
#include <string>
#include <vector>

namespace sandpool::testing {

struct TarEntry {
  std::string path;
  /// A file's bytes, or a link's target.
  std::string data;
  /// With no type, it is a hard link to `data`.
  mode_t mode = S_IFREG | 0644;
  int64_t uid = 0;
  int64_t gid = 0;
  std::map<std::string, std::string> attributes;
};
using TarEntries = std::vector<TarEntry>;

inline TarEntry folder_entry(std::string path, mode_t mode = 0755) { return {std::move(path), "", S_IFDIR | mode}; }
inline TarEntry link_entry(std::string path, std::string to) {
  return {std::move(path), std::move(to), S_IFLNK | 0777};
}
inline TarEntry hard_link_entry(std::string path, std::string to) { return {std::move(path), std::move(to), 0}; }

std::string tar_of(const TarEntries& entries, bool gzip = false);

/// The host's own programs in /bin, with their libraries.
TarEntries programs(const std::vector<std::string>& names);

}  // namespace sandpool::testing
