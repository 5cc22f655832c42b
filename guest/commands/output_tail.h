// The latest of what a command has written, on both of its streams.
#pragma once

#include <cstdint>
#include <deque>
#include <string>

#include "core/units.h"

namespace sandpool::guest {

/// Positions count the bytes of both streams, from the start of the command.
class OutputTail {
 public:
  static constexpr size_t kRetained = 256 * kKiB;

  struct Piece {
    std::string_view stream;
    std::string_view data;
  };

  uint64_t first() const { return chunks_.empty() ? end_ : chunks_.front().start; }
  uint64_t end() const { return end_; }
  Piece piece_at(uint64_t position) const;
  /// The memory that it takes.
  size_t cost() const;

  /// It then drops the oldest output until its cost is within `most`, but none from `needed` on.
  void add(std::string_view stream, std::string_view data, size_t most, uint64_t needed = UINT64_MAX);

 private:
  struct Chunk {
    std::string_view stream;
    uint64_t start;
    std::string data;
  };

  std::deque<Chunk> chunks_;
  uint64_t end_ = 0;
};

}  // namespace sandpool::guest
