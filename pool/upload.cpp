#include "pool/upload.h"

#include <algorithm>

namespace sandpool::pool {
namespace {

namespace wire = protocol::guest;

/// Of a slot's bytes, this many may be on their way into it.
constexpr size_t kMostUnwritten = 1 * kMiB;

}  // namespace

size_t Upload::write(uint64_t call, std::string_view data, Millis linger) {
  if (pieces_.empty() || pieces_.back().closed) {
    if (pieces_.size() == wire::kSlotsEachWay) return 0;
    pieces_.push_back({{.slot = pieces_.empty() ? 0 : (pieces_.back().range.slot + 1) % wire::kSlotsEachWay}});
  }
  owner_ = call;
  Piece& piece = pieces_.back();
  const size_t size = std::min({data.size(), wire::kLaneSlot - piece.range.bytes, kMostUnwritten - piece.unwritten});
  if (size == 0) return 0;
  lane_.write(piece.range.slot * wire::kLaneSlot + piece.range.bytes, std::string(data.substr(0, size)),
              [this, size](const Status& status) { on_written(size, status); });
  piece.range.bytes += size;
  piece.unwritten += size;
  piece.closed = piece.range.bytes == wire::kLaneSlot;
  lingered_ = false;
  linger_.after(linger, [this] {
    lingered_ = true;
    announce_ready();
  });
  return size;
}

void Upload::on_written(size_t size, const Status& status) {
  if (!status.ok()) return std::function(events_.on_failure)(status.error());
  std::ranges::find_if(pieces_, &Piece::unwritten)->unwritten -= size;
  announce_ready();
  std::function(events_.on_room)(owner_);
}

void Upload::flush() {
  if (!pieces_.empty()) pieces_.back().closed = true;
  announce_ready();
}

void Upload::on_freed() {
  if (pieces_.empty() || !pieces_.front().announced)
    throw Failure(Code::sandbox_lost, "it freed a slot of the lane that it was not given");
  pieces_.pop_front();
  announce_ready();
  std::function(events_.on_room)(owner_);
}

void Upload::announce_ready() {
  if (lingered_ && pieces_.size() == 1 && pieces_.front().unwritten == 0) pieces_.front().closed = true;
  for (Piece& piece : pieces_) {
    if (!piece.closed || piece.unwritten > 0) return;
    if (!std::exchange(piece.announced, true)) events_.announce(owner_, piece.range);
  }
}

}  // namespace sandpool::pool
