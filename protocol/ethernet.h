// The link between a guest and its network helper. It is a stream of Ethernet frames, each after a 2-byte big-endian
// length.
#pragma once

#include <string>

#include "core/byte_queue.h"

namespace sandpool::protocol::ethernet {

/// Few packets carry much, and four of them still fit the helper's TCP window.
inline constexpr size_t kMtu = 16000;
inline constexpr size_t kHeader = 14;

// These are set aside for such links, and so hide no address that an operator might open.
inline constexpr const char* kNetwork = "192.0.0.0";
inline constexpr const char* kRouter = "192.0.0.1";  ///< Also the name server, and the host's loopback.
inline constexpr const char* kGuest = "192.0.0.2";
inline constexpr unsigned kPrefix = 29;
inline constexpr const char* kNetwork6 = "fd73:6e64:706c::";
inline constexpr const char* kRouter6 = "fd73:6e64:706c::1";
inline constexpr const char* kGuest6 = "fd73:6e64:706c::2";
inline constexpr unsigned kPrefix6 = 64;

inline size_t read_16(std::string_view bytes, size_t at) {
  return static_cast<unsigned char>(bytes.at(at)) << 8 | static_cast<unsigned char>(bytes.at(at + 1));
}

inline std::string as_16(size_t number) { return {static_cast<char>(number >> 8), static_cast<char>(number)}; }

/// Changes two bytes, and the checksum that covers them.
inline void replace_16(std::string& frame, size_t at, size_t value, size_t checksum_at) {
  frame.replace(checksum_at, 2, as_16((read_16(frame, checksum_at) + read_16(frame, at) + 0xffff - value) % 0xffff));
  frame.replace(at, 2, as_16(value));
}

/// Where the header after IP's starts, if that is of `protocol` and has `size` bytes. Otherwise 0.
inline size_t find_payload(std::string_view frame, int protocol, size_t size) {
  const size_t type = frame.size() >= kHeader + 20 ? read_16(frame, kHeader - 2) : 0;
  if (type != 0x0800 && type != 0x86dd) return 0;
  const size_t start = kHeader + (type == 0x0800 ? 4 * (frame[kHeader] & 15) : 40);
  return frame[kHeader + (type == 0x0800 ? 9 : 6)] == protocol && frame.size() >= start + size ? start : 0;
}

inline void append_packet(std::string& out, std::string_view frame) { out.append(as_16(frame.size())).append(frame); }

/// Gives `take` each whole frame in the queue.
template <class Take>
void take_packets(ByteQueue& queue, Take take) {
  while (queue.size() >= 2 && queue.size() >= 2 + read_16(queue.view(), 0)) {
    const std::string_view frame = queue.view().substr(2, read_16(queue.view(), 0));
    take(frame);
    queue.consume(2 + frame.size());
  }
}

}  // namespace sandpool::protocol::ethernet
