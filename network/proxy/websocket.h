// Takes secrets out of the frames that a WebSocket's server sends, even if a message is in several.
#pragma once

#include <deque>

#include "core/byte_queue.h"
#include "network/proxy/redactor.h"

namespace sandpool::network::proxy {

class WebSocketFilter {
 public:
  explicit WebSocketFilter(const Redactor& redactor) : redactor_(redactor) {}

  /// Returns what may be passed on now. The frames keep their sizes. Throws Failure if one is masked or compressed.
  std::string add(std::string_view data);

 private:
  static constexpr size_t kMostWaitingFrames = 65536;

  /// One whose payload the redactor has not yet given back whole.
  struct Frame {
    std::string before;  ///< Its header, or all of a control frame.
    uint64_t missing = 0;
  };

  /// Returns false if it is not all there.
  bool read_header();
  void pass_on(std::string_view payload, std::string& out);

  Redactor redactor_;
  ByteQueue input_;
  uint64_t unread_ = 0;  ///< Of the present frame's payload.
  bool ends_message_ = false;
  std::deque<Frame> waiting_;
};

}  // namespace sandpool::network::proxy
