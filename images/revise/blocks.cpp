#include "images/revise/blocks.h"

#include <algorithm>

#include "core/error.h"

namespace sandpool::images {

Blocks::Blocks(Fd base, Fd changed, uint64_t limit)
    : base_(std::move(base)), changed_(std::move(changed)), limit_(limit), states_(size_of(base_) / kBlock, kKept) {}

void Blocks::require_inside(uint64_t offset, uint64_t size) const {
  if (size > count() * kBlock || offset > count() * kBlock - size)
    throw Failure(Code::corrupt, "the image refers to a place beyond its end");
}

std::string Blocks::read(uint64_t offset, size_t size) const {
  require_inside(offset, size);
  std::string data(size, '\0');
  for (size_t done = 0, part = 0; done < size; done += part, offset += part) {
    part = std::min(size - done, kBlock - offset % kBlock);
    const char state = states_[offset / kBlock];
    if (state != kZeros) read_at(state == kKept ? base_ : changed_, offset, {&data[done], part}, "the image");
  }
  return data;
}

void Blocks::write(uint64_t offset, std::string_view data) {
  require_inside(offset, data.size());
  if (data.empty()) return;
  const uint64_t first = offset / kBlock;
  const uint64_t last = (offset + data.size() - 1) / kBlock;
  for (const uint64_t edge : {first, last}) {
    if (states_[edge] != kChanged) write_at(changed_, edge * kBlock, read(edge * kBlock, kBlock), "the image");
  }
  write_at(changed_, offset, data, "the image");
  states_.replace(first, last - first + 1, last - first + 1, kChanged);
}

void Blocks::zero(uint64_t offset, uint64_t size) {
  require_inside(offset, size);
  for (uint64_t part = 0; size > 0; size -= part, offset += part) {
    part = std::min(size, kBlock - offset % kBlock);
    part == kBlock ? void(states_[offset / kBlock] = kZeros) : write(offset, std::string(part, '\0'));
  }
}

uint64_t Blocks::grow(uint64_t count) {
  const uint64_t first = states_.size();
  if (count > limit_ / kBlock || first + count > limit_ / kBlock) throw Failure(Code::too_large, "the image is full");
  states_.append(count, kZeros);
  return first;
}

}  // namespace sandpool::images
