// A saved machine is a set of named, sparse files: its parts. This is how they leave a machine. All of it blocks.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "core/units.h"
#include "io/files.h"

namespace sandpool::store {

/// Pages are read this many bytes at a time. That is small enough to stay in the cache until it has been hashed.
inline constexpr size_t kBatchSize = 512 * kKiB;

/// The names of parts, which are also those of files in a machine's folder. A back end may have others.
inline constexpr std::string_view kScratchFile = "scratch";
inline constexpr std::string_view kMemoryFile = "memory";
inline constexpr std::string_view kStateFile = "devices";
inline constexpr std::string_view kLaneFile = "lane";
/// Not a part. A VMM can only read what is in its folder's folders, but it sees what is put there later.
inline constexpr std::string_view kWorkspaceFile = "given/workspace";

using Parts = std::map<std::string, Fd, std::less<>>;

class PartSink {
 public:
  /// What the pages that are not given hold.
  enum class Rest { zeros, unchanged };

  virtual ~PartSink() = default;
  /// `unchanged` is since the snapshot that the machine was restored from.
  virtual void begin(std::string_view name, uint64_t size, Rest rest) = 0;
  /// Whole pages in rising order, of which only the part's last may be short.
  virtual void add(uint64_t offset, std::string_view pages) = 0;
};

/// Gives some of a machine's parts. It may run on any thread, and throws Failure if the machine has gone.
using PartReader = std::function<void(PartSink&)>;

void read_bytes(PartSink& sink, std::string_view name, std::string_view bytes);
/// Skips the file's holes.
void read_file(PartSink& sink, std::string_view name, const Fd& file);

}  // namespace sandpool::store
