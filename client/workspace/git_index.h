// The entries of git's index.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <string>
#include <vector>

namespace sandpool::git {

struct IndexEntry {
  static constexpr uint32_t kSkipWorkTree = 1U << 30;

  std::string path;
  std::string id;
  uint32_t mode = 0;
  uint32_t flags = 0;
  /// The file as git last saw it. With zeros, git compares its contents.
  uint32_t seconds = 0;
  uint32_t nanoseconds = 0;
  uint32_t size = 0;

  bool describes(const struct stat& file) const;
};

/// From `git ls-files -z --stage --debug`, those whose paths start with `prefix`, without it.
std::vector<IndexEntry> parse_index(const std::string& listing, const std::string& prefix);

/// An index file with zeros for its checksum. No command of git's can put a time and a size of our choosing in one.
std::string index_file(const std::vector<IndexEntry>& entries, size_t id_bytes);

}  // namespace sandpool::git
