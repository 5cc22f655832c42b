#include "vmm/http/client.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "core/text.h"
#include "io/unix_socket.h"

namespace sandpool::vmm::http {
namespace {

constexpr size_t kLongestResponse = 64 * kKiB;
constexpr size_t kQuotedBody = 1 * kKiB;
constexpr Millis kLongestRetry{16};

}  // namespace

std::string describe(const Requests& requests) {
  std::string lines;
  for (const Request& request : requests) lines += cat(request.method, " ", request.path, " ", request.body, "\n");
  return lines;
}

std::optional<Response> take_response(std::string& bytes) {
  constexpr std::string_view kBlankLine = "\r\n\r\n";
  constexpr std::string_view kLength = "\r\ncontent-length:";
  constexpr std::string_view kStart = "http/1.1 ";
  const auto unreadable = [&] { return Failure(Code::io_error, "the unreadable answer " + quote(bytes)); };
  const size_t end = bytes.find(kBlankLine);
  if (bytes.size() > kLongestResponse) throw unreadable();
  if (end == std::string::npos) return {};
  std::string head = bytes.substr(0, end);
  std::ranges::transform(head, head.begin(), [](unsigned char letter) { return std::tolower(letter); });
  const size_t length_at = head.find(kLength);
  const uint64_t length =
      length_at == std::string::npos ? 0 : std::strtoull(&head[length_at + kLength.size()], nullptr, 10);
  if (!head.starts_with(kStart) || length > kLongestResponse) throw unreadable();
  if (bytes.size() < end + kBlankLine.size() + length) return {};
  Response response{std::atoi(head.substr(kStart.size(), 3).c_str()), bytes.substr(end + kBlankLine.size(), length)};
  bytes.erase(0, end + kBlankLine.size() + length);
  return response;
}

void Client::send(const Requests& requests, std::function<void(Status)> done) {
  unanswered_.assign(requests.begin(), requests.end());
  done_ = std::move(done);
  stream_ ? send_next() : connect();
}

void Client::connect() {
  try {
    stream_.emplace(
        loop_, io::connect_to(socket_),
        io::Stream::Events{
            .on_data = [this](std::string_view bytes) { receive(bytes); }, .on_end = [] {}, .on_broken = [] {}});
  } catch (const Failure&) {
    retry_.after(retry_delay_, [this] { connect(); });
    retry_delay_ = std::min(retry_delay_ + Millis(1), kLongestRetry);
    return;
  }
  send_next();
}

void Client::send_next() {
  if (unanswered_.empty()) return std::exchange(done_, nullptr)(kOk);
  const Request& next = unanswered_.front();
  const std::string length =
      next.body.empty() ? "" : cat("Content-Type: application/json\r\nContent-Length: ", next.body.size(), "\r\n");
  stream_->output() += cat(next.method, " ", next.path, " HTTP/1.1\r\nHost: localhost\r\n", length, "\r\n", next.body);
}

void Client::receive(std::string_view bytes) {
  if (!done_) return;
  std::optional<Response> response;
  try {
    response = take_response(received_ += bytes);
  } catch (const Failure& failure) {
    response = {0, failure.what()};
  }
  if (!response) return;
  if (response->status / 100 != 2) {
    const Request& refused = unanswered_.front();
    return std::exchange(done_,
                         nullptr)(Error{Code::io_error, cat("refused ", refused.method, " ", refused.path, " with ",
                                                            printable(response->body.substr(0, kQuotedBody)))});
  }
  unanswered_.pop_front();
  send_next();
}

}  // namespace sandpool::vmm::http
