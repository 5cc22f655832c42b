#include "channel/channel.h"

#include <cstring>

#include "core/ids.h"
#include "core/text.h"
#include "protocol/guest.h"

namespace sandpool::channel {
namespace {

constexpr Millis kLongestRetry{500};
// A guest's frames hold at most a page of a folder's listing, and each costs the loop time to decode.
constexpr size_t kMaxGuestElements = 65536;
/// A packet that holds only the smallest frame is less than this many times as large.
constexpr size_t kMostOverhead = 4;

uint64_t random_number() {
  uint64_t number = 0;
  std::memcpy(&number, random_bytes(sizeof number).data(), sizeof number);
  return number | 1;  // never 0, which is the epoch of a guest that has just booted
}

}  // namespace

Channel::Channel(io::Loop& loop, Events events, bool batching)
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
  if (!events_.on_violation) return;
  try {
    attach(events_.connect());
  } catch (const Failure&) {
    retry();
  }
}

void Channel::attach(Fd socket) {
  ++counters_.connections;
  waste_ -= std::min(waste_, protocol::Link::kReplayLimit);  // for the tail of the last
  link_.connect(random_number(), std::exchange(events_.starts_idle, false));
  stream_.emplace(loop_, std::move(socket),
                  io::Stream::Events{.on_data = [this](std::string_view wire) { receive(wire); },
                                     .on_end = [this] { retry(); },
                                     .on_broken = [this] { retry(); },
                                     .gather = [this](std::string& wire) { gather(wire); }});
  stream_->output();
  if (events_.may_go_unanswered) expect_greeting();
}

void Channel::expect_greeting() {
  retry_.after(greeting_wait_, [this] {
    if (paused_ || quiet_) return expect_greeting();  // it may have come, and not been read
    greeting_wait_ *= 2;
    retry();
  });
}

void Channel::set_quiet(bool quiet) {
  quiet_ = quiet;
  if (!stream_) return;
  stream_->pause_reading(paused_ || quiet_);
  stream_->output();
}

void Channel::gather(std::string& wire) {
  if (quiet_) return;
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
  if (!events_.on_violation) return;
  retries_paid_ -= kLongestRetry;  // this one is not the guest's doing
  retry();
}

void Channel::retry() {
  stream_.reset();
  retry_.after(retry_delay_, [this] { connect(); });
  retry_delay_ = std::min(retry_delay_ * 2, kLongestRetry);
}

// Each connection costs a replay, so a guest that greets and hangs up must not set the pace.
void Channel::on_greeted() {
  if (stream_) retry_.cancel();
  greeting_wait_ = kFirstGreetingWait;
  const TimePoint now = Clock::now();
  if (retries_paid_ > now + kQuickRetries * kLongestRetry) return;
  retries_paid_ = std::max(retries_paid_, now) + kLongestRetry;
  retry_delay_ = Millis(1);
}

void Channel::count_waste(size_t arrived, size_t useful) {
  waste_ += arrived;
  waste_ -= std::min(waste_, kMostOverhead * useful);
  if (waste_ > kMostWaste)
    throw Failure(Code::sandbox_lost, cat("it sent ", format_size(kMostWaste), " that said nothing"));
}

void Channel::receive(std::string_view wire) {
  if (!events_.on_violation) return;
  const auto alive = lifetime_.watch();
  try {
    const size_t held = link_.held();
    const auto received = link_.receive(wire);
    count_waste(wire.size(), received.bytes.size() + held - link_.held());
    if (received.greeted) on_greeted();
    if (stream_) stream_->output();  // an acknowledgement may be due, or may have made room
    frames_.feed(received.bytes);
    while (auto frame = paused_ ? std::nullopt : frames_.next()) {
      events_.on_frame(std::move(frame->value()));
      if (alive.expired()) return;
    }
    if (stream_) stream_->pause_reading(paused_ || quiet_);
  } catch (const std::exception& exception) {
    if (alive.expired()) return;
    stream_.reset();
    retry_.cancel();
    std::exchange(events_.on_violation, nullptr)(exception.what());
  }
}

}  // namespace sandpool::channel
