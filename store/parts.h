// A saved machine is a set of named, sparse files: its parts. This is how they leave a machine. All of it blocks.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "core/fd.h"

namespace sandpool::vmm {

inline constexpr size_t kPageSize = 4096;

/// The jail gives it to each file that machines share, unless the file has it already.
inline constexpr mode_t kSharedMode = 0444;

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
using Reader = std::function<void(PartSink&)>;

void read_bytes(PartSink& sink, std::string_view name, std::string_view bytes);
/// Skips the file's holes.
void read_file(PartSink& sink, std::string_view name, const Fd& file);
/// Opens a file that a VMM has had its hands on, and refuses a link or a device in its place.
Fd open_untrusted(const std::string& path);

/// A file in memory that a VMM has mapped privately.
struct MappedFile {
  ino_t inode = 0;
  uint64_t size = 0;
};

using PageAddresses = std::vector<uint64_t>;

/// Of the part `memory`: the pages that a forked process still shares with its server. It may be running.
PageAddresses read_inherited_memory(PartSink& sink, pid_t pid, MappedFile file);
/// The part `memory`: the pages that differ in the process's map from `file`, but for those of `inherited` that it has
/// left alone. `process` is a pidfd for `pid`.
void read_changed_memory(PartSink& sink, const Fd& process, pid_t pid, MappedFile file, const PageAddresses& inherited);

}  // namespace sandpool::vmm
