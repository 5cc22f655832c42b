#include "guest/commands/output_tail.h"

#include <algorithm>

namespace sandpool::guest {
namespace {

constexpr size_t kChunkOverhead = 64;
constexpr size_t kMergedChunk = 16 * kKiB;

}  // namespace

OutputTail::Piece OutputTail::piece_at(uint64_t position) const {
  const Chunk& chunk = *std::prev(std::ranges::upper_bound(chunks_, position, {}, &Chunk::start));
  return {chunk.stream, std::string_view(chunk.data).substr(position - chunk.start)};
}

size_t OutputTail::cost() const { return end_ - first() + chunks_.size() * kChunkOverhead; }

void OutputTail::add(std::string_view stream, std::string_view data, size_t most, uint64_t needed) {
  if (data.size() > most && needed == UINT64_MAX) {
    chunks_.clear();
    end_ += data.size() - most;
    data.remove_prefix(data.size() - most);
  }
  for (; !data.empty(); data.remove_prefix(std::min(data.size(), kMergedChunk))) {
    const std::string_view piece = data.substr(0, kMergedChunk);
    if (chunks_.empty() || chunks_.back().stream != stream || chunks_.back().data.size() + piece.size() > kMergedChunk)
      chunks_.push_back({stream, end_, {}});
    chunks_.back().data += piece;
    end_ += piece.size();
  }
  while (cost() > most && chunks_.front().start + chunks_.front().data.size() <= needed) chunks_.pop_front();
}

}  // namespace sandpool::guest
