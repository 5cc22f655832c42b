#include "channel/lane_upload.h"

#include <algorithm>

namespace sandpool::channel {
namespace {

namespace wire = protocol::guest;

constexpr size_t kMostStaged = 512 * kKiB;

}  // namespace

size_t LaneUpload::write(uint64_t call, std::string_view data, Millis linger) {
  if (pieces_.empty() || pieces_.back().closed) {
    if (pieces_.size() == wire::kSlotsEachWay) return 0;
    pieces_.push_back({{.slot = pieces_.empty() ? 0 : (pieces_.back().range.slot + 1) % wire::kSlotsEachWay}});
    lingered_ = false;
    linger_.after(linger, [this] {
      lingered_ = true;
      announce_ready();
    });
  }
  owner_ = call;
  Piece& piece = pieces_.back();
  const size_t size = std::min({data.size(), wire::kLaneSlot - piece.range.bytes, kMostStaged - piece.staged.size()});
  piece.staged += data.substr(0, size);
  piece.range.bytes += size;
  piece.closed = piece.range.bytes == wire::kLaneSlot;
  write_staged();
  return size;
}

void LaneUpload::write_staged() {
  const auto next = std::ranges::find_if(pieces_, [](const Piece& piece) { return !piece.staged.empty(); });
  if (next == pieces_.end() || std::exchange(writing_, true)) return;
  lane_.write(next->range.slot * wire::kLaneSlot + next->written, std::exchange(next->staged, {}),
              [this, &piece = *next, end = next->range.bytes](const Status& status) {
                if (!status.ok()) return std::function(events_.on_failure)(status.error());
                piece.written = end;
                writing_ = false;
                write_staged();
                announce_ready();
                std::function(events_.on_room)(owner_);
              });
}

void LaneUpload::flush() {
  if (!pieces_.empty()) pieces_.back().closed = true;
  announce_ready();
}

void LaneUpload::on_freed() {
  if (pieces_.empty() || !pieces_.front().announced)
    throw Failure(Code::sandbox_lost, "it freed a slot of the lane that it was not given");
  pieces_.pop_front();
  announce_ready();
  std::function(events_.on_room)(owner_);
}

void LaneUpload::announce_ready() {
  if (lingered_ && pieces_.size() == 1) pieces_.front().closed = true;
  for (Piece& piece : pieces_) {
    if (!piece.closed || piece.written < piece.range.bytes) return;
    if (!std::exchange(piece.announced, true)) events_.announce(owner_, piece.range);
  }
}

}  // namespace sandpool::channel
