// Reads from a VMM's process the pages that its guest has changed. All of it blocks.
#pragma once

#include "store/parts.h"

namespace sandpool::vmm {

/// A file in memory that a VMM has mapped privately.
struct MappedFile {
  ino_t inode = 0;
  uint64_t size = 0;
};

struct GuestMemory {
  pid_t pid = 0;
  MappedFile file;
  std::function<Fd()> open;  ///< Gives the process's /proc/PID/mem.
};

using PageAddresses = std::vector<uint64_t>;

/// Of the part `memory`: the pages that a forked process still shares with its server. It may be running.
PageAddresses read_inherited_memory(store::PartSink& sink, const GuestMemory& guest);
/// The part `memory`: the pages that differ in the process's map from its file, but for those of `inherited` that it
/// has left alone. `process` is a pidfd for it.
void read_changed_memory(store::PartSink& sink, const Fd& process, const GuestMemory& memory,
                         const PageAddresses& inherited);

}  // namespace sandpool::vmm
