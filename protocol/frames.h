// Framing: a 4-byte big-endian length, then one MessagePack map.
#pragma once

#include <optional>

#include "core/byte_queue.h"
#include "core/error.h"
#include "core/units.h"
#include "protocol/codec.h"

namespace sandpool::protocol {

inline constexpr size_t kMaxFrame = 16 * kMiB;

/// Throws `too_large`, leaving `out` as it was, if the frame would pass `limit`.
void append_frame(std::string& out, const Map& message, size_t limit = kMaxFrame);

/// Cuts a byte stream into frames. A bad frame yields an error and is skipped, so the stream stays usable.
class FrameReader {
 public:
  explicit FrameReader(size_t max_frame = kMaxFrame, size_t max_elements = kMaxElements)
      : max_frame_(max_frame), max_elements_(max_elements) {}

  void feed(std::string_view bytes);
  std::optional<Result<Map>> next();
  /// Bytes fed that no frame has used.
  size_t buffered() const { return bytes_.size(); }
  void reset();

 private:
  size_t max_frame_;
  size_t max_elements_;
  size_t to_skip_ = 0;
  ByteQueue bytes_;
};

}  // namespace sandpool::protocol
