#include "server/socket_pumps.h"

#include <sys/socket.h>

#include "core/text.h"
#include "io/unix_socket.h"
#include "server/connection.h"

namespace sandpool::server {
namespace {

constexpr Millis kLongestStall = std::chrono::minutes(2);
constexpr size_t kMostUnwritten = 1 * kMiB;

}  // namespace

SocketPump::SocketPump(Request& request, io::Stream::Events events)
    : Pump(request), stall_(request.connection().loop()) {
  Fd ours;
  std::tie(ours, theirs_) = io::socket_pair();
  socket_ = ours.get();
  stream_.emplace(request.connection().loop(), std::move(ours), std::move(events));
}

void SocketPump::close() {
  stall_.cancel();
  stream_.reset();
}

void SocketPump::wait_for_client(bool waiting) {
  if (!waiting) return stall_.cancel();
  stall_.after(kLongestStall, [this] {
    request_.fail(
        {Code::timeout, cat("nothing was sent or read for ", format_duration(kLongestStall), "; start again")});
  });
}

InputPump::InputPump(Request& request, Cancel cancel)
    : SocketPump(request, {.on_data = [](std::string_view /*none*/) {},
                           .on_end = [] {},
                           .on_broken = [] {},
                           .on_written = [&request] { request.proceed(); }}),
      cancel_(cancel) {
  proceed();
}

void InputPump::proceed() {
  while (stream_ && !request_.input().empty() && stream_->backlog() < kMostUnwritten) {
    stream_->output() += request_.input();
    request_.take_input(request_.input().size());
  }
  if (!stream_ || sent_all_) return;
  const bool no_more = request_.input_finished() || (request_.awaits_input() && request_.connection().silent());
  sent_all_ = no_more && stream_->backlog() == 0;
  if (sent_all_) shutdown(socket_, SHUT_WR);
  wait_for_client(!no_more && stream_->backlog() == 0);
}

OutputPump::OutputPump(Request& request)
    : SocketPump(request, {.on_data =
                               [this](std::string_view bytes) {
                                 request_.attempt([&] { unsent_ += bytes; });
                                 request_.proceed();
                               },
                           .on_end =
                               [this] {
                                 read_all_ = true;
                                 request_.proceed();
                               },
                           .on_broken = [] {}}),
      finished_(request.connection().loop()) {}

void OutputPump::proceed() {
  if (!unsent_.empty() && request_.connection().room_for_output(request_.id())) {
    size_ += unsent_.size();
    request_.emit("data", std::exchange(unsent_, {}));
  }
  stream_->pause_reading(!unsent_.empty());
  wait_for_client(!unsent_.empty());
  if (read_all_ && unsent_.empty()) finished_.set(size_);
}

}  // namespace sandpool::server
