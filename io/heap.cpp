#include "io/heap.h"

#include <malloc.h>

#include <array>
#include <cstdlib>

#include "core/units.h"

namespace sandpool::io {
namespace {

constexpr size_t kLargestKeptBuffer = 8 * kMiB;
constexpr size_t kMostKeptAtTop = 24 * kMiB;

}  // namespace

void keep_freed_buffers() {
  mallopt(M_MMAP_THRESHOLD, kLargestKeptBuffer);
  mallopt(M_TRIM_THRESHOLD, kMostKeptAtTop);
}

void trim_heaps() { malloc_trim(0); }

// glibc has no call for this. It shrinks a thread's heap only when a `free` leaves more at the top than it may keep.
void trim_own_heap() {
  constexpr size_t kPiece = kLargestKeptBuffer / 2;
  std::array<void* volatile, kMostKeptAtTop / kPiece + 1> pieces{};
  for (void* volatile& piece : pieces) piece = std::malloc(kPiece);
  for (void* const piece : pieces) std::free(piece);
}

}  // namespace sandpool::io
