#include "network/proxy/websocket.h"

#include "core/error.h"

namespace sandpool::network::proxy {

std::string WebSocketFilter::add(std::string_view data) {
  if (redactor_.is_idle()) return std::string(data);
  input_.append(data);
  std::string out;
  while (unread_ > 0 ? !input_.empty() : read_header()) {
    const std::string_view piece = input_.view().substr(0, unread_);
    unread_ -= piece.size();
    pass_on(redactor_.add(piece), out);
    input_.consume(piece.size());
    if (unread_ == 0 && ends_message_) pass_on(redactor_.finish(), out);
  }
  return out;
}

bool WebSocketFilter::read_header() {
  const std::string_view bytes = input_.view();
  if (bytes.size() < 2) return false;
  const auto first = static_cast<uint8_t>(bytes[0]);
  uint64_t size = static_cast<uint8_t>(bytes[1]);
  const bool is_control = (first & 0x08) != 0;
  if ((first & 0x70) != 0 || size > (is_control ? 125U : 127U) || waiting_.size() == kMostWaitingFrames)
    throw Failure(Code::corrupt, "the server's WebSocket frames cannot be checked");
  const size_t header = size == 127 ? 10 : size == 126 ? 4 : 2;
  if (bytes.size() < header + (is_control ? size : 0)) return false;
  if (header > 2) size = 0;
  for (size_t at = 2; at < header; ++at) size = size << 8 | static_cast<uint8_t>(bytes[at]);

  std::string control(bytes.substr(header, is_control ? size : 0));
  redactor_.redact(control);
  unread_ = is_control ? 0 : size;
  ends_message_ = !is_control && (first & 0x80) != 0;
  waiting_.push_back({std::string(bytes.substr(0, header)) + control, unread_});
  input_.consume(header + control.size());
  return true;
}

void WebSocketFilter::pass_on(std::string_view payload, std::string& out) {
  for (; !waiting_.empty(); waiting_.pop_front()) {
    Frame& frame = waiting_.front();
    const std::string_view piece = payload.substr(0, frame.missing);
    out.append(std::exchange(frame.before, {})).append(piece);
    payload.remove_prefix(piece.size());
    frame.missing -= piece.size();
    if (frame.missing > 0) return;
  }
}

}  // namespace sandpool::network::proxy
