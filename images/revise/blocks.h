// A disk image that is read from one file, while the blocks that change go to another.
#pragma once

#include <string>

#include "core/fd.h"
#include "images/revision.h"

namespace sandpool::images {

/// Everything throws Failure.
class Blocks {
 public:
  /// `changed` starts empty, and gets each block at its own offset.
  Blocks(Fd base, Fd changed, uint64_t limit);

  std::string read(uint64_t offset, size_t size) const;
  void write(uint64_t offset, std::string_view data);
  void zero(uint64_t offset, uint64_t size);
  /// Adds that many blocks of zeros, and gives the number of the first.
  uint64_t grow(uint64_t count);

  uint64_t count() const { return states_.size(); }
  /// A `BlockState` for each block.
  const std::string& states() const { return states_; }

 private:
  void require_inside(uint64_t offset, uint64_t size) const;

  Fd base_;
  Fd changed_;
  uint64_t limit_;
  std::string states_;
};

}  // namespace sandpool::images
