#include "io/channel.h"

#include <cstring>

#include "core/ids.h"
#include "protocol/guest.h"

namespace sandpool::io {
namespace {

constexpr Millis kLongestRetry{500};
// A guest's frames hold at most a page of a folder's listing, and each costs the loop time to decode.
constexpr size_t kMaxGuestElements = 65536;

uint64_t random_number() {
  uint64_t number = 0;
  std::memcpy(&number, random_bytes(sizeof number).data(), sizeof number);
  return number | 1;  // never 0, which is the epoch of a guest that has just booted
}

}  // namespace

Channel::Channel(Loop& loop, Events events, bool batching)
    : loop_(loop),
      events_(std::move(events)),
      link_(protocol::Link::Role::host, random_number()),
      frames_(protocol::guest::kMaxFrame, kMaxGuestElements),
      batching_(batching),
      retry_(loop) {
  connect();
}

void Channel::send(const protocol::Map& frame) {
  encoded_.clear();
  protocol::append_frame(encoded_, frame, protocol::guest::kMaxFrame);
  if (batching_) {
    link_.send(encoded_);
  } else {
    queued_bytes_ += queued_.emplace_back(encoded_).size();
  }
  ++counters_.frames_sent;
  if (stream_) stream_->output();
}

void Channel::connect() {
  events_.connect(lifetime_.guard([this](Result<Fd> socket) {
    if (socket.ok()) return attach(std::move(socket.value()));
    reconnect();
  }));
}

void Channel::attach(Fd socket) {
  ++counters_.connections;
  link_.connect(random_number());
  stream_.emplace(loop_, std::move(socket),
                  Stream::Events{.on_data = [this](std::string_view wire) { receive(wire); },
                                 .on_end = [this] { reconnect(); },
                                 .on_broken = [this] { reconnect(); },
                                 .gather = [this](std::string& wire) { gather(wire); }});
  stream_->output();
}

void Channel::gather(std::string& wire) {
  if (!queued_.empty() && link_.unsent() == 0) {
    link_.send(queued_.front());
    queued_bytes_ -= queued_.front().size();
    queued_.pop_front();
  }
  link_.take_wire(wire);
  counters_.writes += wire.empty() ? 0 : 1;
}

void Channel::resume() {
  paused_ = false;
  receive({});
}

void Channel::reconnect() {
  stream_.reset();
  retry_.after(retry_delay_, [this] { connect(); });
  retry_delay_ = std::min(retry_delay_ * 2, kLongestRetry);
}

void Channel::receive(std::string_view wire) {
  const auto alive = lifetime_.watch();
  try {
    const auto received = link_.receive(wire);
    if (received.greeted) retry_delay_ = Millis(1);
    if (stream_) stream_->output();  // an acknowledgement may be due, or may have made room
    frames_.feed(received.bytes);
    while (auto frame = paused_ ? std::nullopt : frames_.next()) {
      events_.on_frame(std::move(frame->value()));
      if (alive.expired()) return;
    }
    if (stream_) stream_->pause_reading(paused_);
  } catch (const Failure& failure) {
    if (alive.expired()) return;
    stream_.reset();
    std::exchange(events_.on_violation, nullptr)(failure.what());
  }
}

}  // namespace sandpool::io
