// The daemon's end of a sandbox's bulk lane: a file in memory, read and written through the loop's ring if it has one.
#pragma once

#include "core/error.h"
#include "io/loop.h"

namespace sandpool::io {

/// The guest can rewrite the file at any time, so it is never mapped: a read is the one copy that anybody looks at.
/// Writes end in order, and so do reads.
class Lane {
 public:
  Lane(Loop& loop, Fd file);
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane();

  int fd() const;
  void write(uint64_t offset, std::string data, std::function<void(Status)> done);
  void read(uint64_t offset, size_t size, std::function<void(Result<std::string>)> done);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace sandpool::io
