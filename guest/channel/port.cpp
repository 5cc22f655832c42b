#include "guest/channel/port.h"

#include <sys/socket.h>
#include <unistd.h>

// This needs <sys/socket.h> before it.
#include <linux/vm_sockets.h>

#include "protocol/guest.h"

namespace sandpool::guest {
namespace {
constexpr size_t kCongestedAt = 512 * kKiB;
constexpr size_t kReadSize = 64 * kKiB;
constexpr Millis kRetry{5};
}  // namespace

Port::Port(Fd device, bool listens, Events events)
    : events_(std::move(events)),
      frames_(protocol::guest::kMaxFrame, 2 * protocol::kMaxElements),
      input_(kReadSize, '\0') {
  if (listens) {
    listener_.emplace(std::move(device), [this] { accept_connection(); }).want(true, false);
  } else {
    attach(std::move(device));
  }
}

void Port::accept_connection() {
  sockaddr_vm peer{};
  socklen_t size = sizeof peer;
  Fd connection(accept4(listener_->fd(), reinterpret_cast<sockaddr*>(&peer), &size, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (connection && peer.svm_cid == VMADDR_CID_HOST) attach(std::move(connection));
}

void Port::attach(Fd stream) {
  poll_.emplace(std::move(stream), [this] {
    schedule_flush();
    read_some();
  });
  poll_->want(true, false);
}

bool Port::congested() const { return link_.unsent() > kCongestedAt; }

void Port::send(const protocol::Map& frame) {
  encoded_.clear();
  protocol::append_frame(encoded_, frame, protocol::guest::kMaxFrame);
  link_.send(encoded_);
  if (!batching_) write_now();
  was_congested_ = was_congested_ || congested();
  schedule_flush();
}

void Port::read_some() {
  size_t filled = 0;
  while (filled < input_.size()) {  // the driver returns one page at a time
    const ssize_t got = read(poll_->fd(), input_.data() + filled, input_.size() - filled);
    if (got == 0 || (got < 0 && errno != EAGAIN)) on_cut();
    if (got <= 0) break;
    filled += got;
  }
  const auto received = link_.receive({input_.data(), filled});
  if (received.greeted) written_ = wire_.size();
  if (received.new_epoch) {
    frames_.reset();
    events_.on_new_epoch();
  }
  frames_.feed(received.bytes);
  while (auto frame = frames_.next()) {
    if (frame->ok()) events_.on_frame(std::move(frame->value()));
  }
}

void Port::schedule_flush() {
  if (!std::exchange(flush_due_, true)) defer([this] { flush(); });
}

void Port::write_now() {
  if (resting_ || !poll_) return;
  while (true) {
    if (written_ == wire_.size()) {
      wire_.clear();
      written_ = 0;
      link_.take_wire(wire_);
      if (wire_.empty()) break;
    }
    const ssize_t done = write(poll_->fd(), wire_.data() + written_, wire_.size() - written_);
    if (done < 0 && errno != EAGAIN) return on_cut();
    if (done <= 0) break;
    written_ += done;
  }
  poll_->want(true, written_ < wire_.size());
}

void Port::flush() {
  flush_due_ = false;
  write_now();
  if (was_congested_ && !congested()) {
    was_congested_ = false;
    events_.on_relief();
  }
}

void Port::on_cut() {
  if (listener_) return poll_.reset();
  // A port with no host behind it is always ready, so it is tried on a timer instead.
  resting_ = true;
  poll_->want(false, false);
  retry_.after(kRetry, [this] {
    resting_ = false;
    schedule_flush();
  });
}

}  // namespace sandpool::guest
