#include "protocol/frames.h"

#include <endian.h>

#include <cstring>

#include "core/text.h"

namespace sandpool::protocol {
namespace {
constexpr size_t kPrefix = sizeof(uint32_t);
}

void append_frame(std::string& out, const Map& message, size_t limit) {
  const size_t start = out.size();
  size_t size = 0;
  try {
    out.append(kPrefix, '\0');
    encode(message, out);
    size = out.size() - start - kPrefix;
    if (size > limit) {
      throw Failure(Code::too_large, cat("the message takes ", size, " bytes and the limit is ", format_size(limit),
                                         "; send or ask for less at a time"));
    }
  } catch (const std::exception&) {
    out.resize(start);  // or the stream would go on with half a frame
    throw;
  }
  const uint32_t prefix = htobe32(static_cast<uint32_t>(size));
  std::memcpy(out.data() + start, &prefix, kPrefix);
}

void FrameReader::feed(std::string_view bytes) {
  const size_t skipped = std::min(to_skip_, bytes.size());
  to_skip_ -= skipped;
  bytes_.append(bytes.substr(skipped));
}

std::optional<Result<Map>> FrameReader::next() {
  if (bytes_.size() < kPrefix) return {};
  uint32_t prefix = 0;
  std::memcpy(&prefix, bytes_.view().data(), kPrefix);
  const size_t size = be32toh(prefix);
  if (size > max_frame_) {
    const size_t here = std::min(kPrefix + size, bytes_.size());
    bytes_.consume(here);
    to_skip_ = kPrefix + size - here;
    return Error{Code::bad_request, cat("the frame claims ", size, " bytes and the limit is ", format_size(max_frame_),
                                        "; write the length big-endian, and stream large data with `send`")};
  }
  if (bytes_.size() < kPrefix + size) return {};
  std::optional<Result<Map>> frame;
  try {
    frame.emplace(decode(bytes_.view().substr(kPrefix, size), max_elements_));
  } catch (const std::exception& exception) {
    frame.emplace(to_error(exception));
  }
  bytes_.consume(kPrefix + size);
  return frame;
}

void FrameReader::reset() {
  bytes_.clear();
  to_skip_ = 0;
}

}  // namespace sandpool::protocol
