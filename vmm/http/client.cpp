#include "vmm/http/client.h"

#include <algorithm>

#include "core/text.h"
#include "io/unix_socket.h"

namespace sandpool::vmm::http {
namespace {

constexpr size_t kQuotedBody = 1 * kKiB;
constexpr Millis kLongestRetry{16};

}  // namespace

std::string describe(const Requests& requests) {
  std::string lines;
  for (const Request& request : requests) lines += cat(request.method, " ", request.path, " ", request.body, "\n");
  return lines;
}

io::Task<> Client::send(Requests requests) {
  for (const Request& request : requests) co_await ask(request);
}

io::Task<std::string> Client::ask(Request request) {
  co_await connect();
  const std::string length =
      request.body.empty() ? ""
                           : cat("Content-Type: application/json\r\nContent-Length: ", request.body.size(), "\r\n");
  stream_->output() +=
      cat(request.method, " ", request.path, " HTTP/1.1\r\nHost: localhost\r\n", length, "\r\n", request.body);
  Response response = co_await awaited_.emplace(loop_).task();
  if (response.status / 100 == 2) co_return std::move(response.body);
  throw Failure(Code::io_error, cat("refused ", request.method, " ", request.path, " with ",
                                    printable(response.body.substr(0, kQuotedBody))));
}

io::Task<> Client::connect() {
  const io::Stream::Events events{
      .on_data = [this](std::string_view bytes) { receive(bytes); }, .on_end = [] {}, .on_broken = [] {}};
  for (Millis delay{1}; !stream_; delay = std::min(delay + Millis(1), kLongestRetry)) {
    try {
      stream_.emplace(loop_, io::connect_to(socket_), events);
    } catch (const Failure&) {
      // It is not listening yet.
    }
    if (!stream_) co_await io::sleep(loop_, delay);
  }
}

void Client::receive(std::string_view bytes) {
  if (!awaited_) return;
  std::optional<Response> response;
  try {
    responses_.feed(bytes);
    response = responses_.next();
  } catch (const Failure& failure) {
    response = {0, failure.what()};
  }
  if (response) std::exchange(awaited_, std::nullopt)->set(std::move(*response));
}

}  // namespace sandpool::vmm::http
