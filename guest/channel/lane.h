// The agent's end of the bulk lane: a disk that the daemon also reads and writes, at a few exits for megabytes.
#pragma once

#include <array>
#include <set>
#include <span>

#include "guest/events.h"
#include "protocol/guest.h"

namespace sandpool::guest {

/// What direct I/O needs of addresses, offsets and sizes.
inline constexpr size_t kBlock = 4096;

/// Makes a file's reads and writes bypass the page cache, or stop doing so. Returns whether they now do.
bool bypass_cache(int fd, bool bypass);

/// Both buffers are aligned for direct I/O, so the emulated CPU never has to copy a file's bytes.
class Lane {
 public:
  explicit Lane(Fd device);

  /// The daemon says whether there is anything behind the disk.
  void enable(bool enabled) { enabled_ = enabled; }
  bool enabled() const { return enabled_; }
  void reset() {
    senders_ = {};
    unload();
  }

  /// Valid until `unload`. Throws Failure.
  std::string_view load(const protocol::guest::LanePiece& piece);
  void unload();

  bool has_free_slot() const;
  bool used_by(uint64_t call) const;
  std::span<char> outgoing() const { return {buffers_ + protocol::guest::kLaneSlot, protocol::guest::kLaneSlot}; }
  /// Puts the start of `outgoing` in a free slot, and returns that. Throws Failure.
  uint64_t store(uint64_t call, size_t size);
  void free(uint64_t slot) { senders_.at(slot - protocol::guest::kSlotsEachWay) = 0; }

 private:
  void make_contiguous(char* buffer, size_t size);
  void release_when_idle();

  Fd device_;
  /// Firecracker's disks take one contiguous piece of memory for each request, so their buffers are huge pages.
  bool one_piece_;
  std::set<char*> contiguous_;
  char* buffers_ = nullptr;
  bool enabled_ = false;
  bool loaded_ = false;
  Timer idle_;
  std::array<uint64_t, protocol::guest::kSlotsEachWay> senders_{};
};

}  // namespace sandpool::guest
