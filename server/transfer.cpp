#include "server/transfer.h"

#include <sys/socket.h>

#include "core/text.h"
#include "io/unix_socket.h"
#include "server/connection.h"
#include "server/router.h"

namespace sandpool::server {
namespace {

constexpr Millis kLongestStall = std::chrono::minutes(2);
constexpr size_t kMostUnwritten = 1 * kMiB;

}  // namespace

Transfer::Transfer(Request& request) : request_(request), stall_(request.connection().services().loop) {}

void Transfer::close() {
  stall_.cancel();
  stream_.reset();
}

Fd Transfer::connect(io::Stream::Events events) {
  auto [ours, theirs] = io::socket_pair();
  socket_ = ours.get();
  stream_.emplace(request_.connection().services().loop, std::move(ours), std::move(events));
  return std::move(theirs);
}

void Transfer::wait_for_client(bool waiting) {
  if (!waiting) return stall_.cancel();
  stall_.after(kLongestStall, [this] {
    request_.fail(
        {Code::timeout, cat("nothing was sent or read for ", format_duration(kLongestStall), "; start again")});
  });
}

Fd Inbound::connect() {
  return Transfer::connect({.on_data = [](std::string_view /*none*/) {},
                            .on_end = [] {},
                            .on_broken = [] {},
                            .on_written = [this] { request_.proceed(); }});
}

void Inbound::proceed() {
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

}  // namespace sandpool::server
