#include "network/proxy/connection.h"

#include <sys/socket.h>

#include <cerrno>

namespace sandpool::network::proxy {
namespace {

/// One end is not read while this much waits for the other.
constexpr size_t kMostWaiting = 128 * kKiB;
/// The proxy's own answers must not pile up either, but a full download must not stop an upload.
constexpr size_t kMostAnswers = 8 * kMostWaiting;

/// Nothing if there is none yet, and an empty text at the end. `has_failed` tells an error from an orderly end.
std::optional<std::string_view> receive_from(const Fd& socket, bool& has_failed) {
  static std::array<char, 64 * kKiB> buffer;
  const ssize_t got = recv(socket.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
  if (got < 0 && errno == EAGAIN) return {};
  has_failed = has_failed || got < 0;
  return std::string_view(buffer.data(), std::max<ssize_t>(got, 0));
}

pollfd watching(const Fd& socket, bool reads, bool writes) {
  return {reads || writes ? socket.get() : -1, static_cast<short>((reads ? POLLIN : 0) | (writes ? POLLOUT : 0)), 0};
}

}  // namespace

Connection::Connection(SandboxState& sandbox, NewConnection facts, Fd guest, Fd server)
    : guest_{std::move(guest)}, server_{std::move(server)}, session_(out_, sandbox, std::move(facts)) {}

bool Connection::wants_guest() const {
  return !guest_.has_ended && !is_broken_ && out_.to_server.bytes.size() + session_.held() < kMostWaiting &&
         out_.to_guest.bytes.size() < kMostAnswers;
}

std::array<pollfd, 2> Connection::wanted() const {
  if (is_connecting_) return {watching(guest_.socket, true, false), watching(server_.socket, false, true)};
  const bool wants_server = !server_.has_ended && !is_broken_ && out_.to_guest.bytes.size() < kMostWaiting;
  pollfd guest = watching(guest_.socket, wants_guest(), !out_.to_guest.bytes.empty());
  if (guest_.has_ended && !guest_.is_shut) guest.fd = guest_.socket.get();  // only to hear it hang up
  return {guest, watching(server_.socket, wants_server, !out_.to_server.bytes.empty())};
}

void Connection::read(short guest_events, short server_events) {
  constexpr short kReadable = POLLIN | POLLHUP | POLLERR;
  if (is_connecting_) {
    is_broken_ = guest_events != 0;
    if (!is_broken_ && server_events != 0) finish_connecting();
    return;
  }
  try {
    if ((guest_events & kReadable) != 0) read_guest((guest_events & POLLHUP) != 0);
    if ((server_events & kReadable) != 0 && !server_.has_ended && !is_broken_) read_server();
  } catch (const std::exception&) {
    is_broken_ = true;
  }
}

void Connection::finish_connecting() {
  int error = 0;
  socklen_t size = sizeof error;
  is_broken_ = getsockopt(server_.socket.get(), SOL_SOCKET, SO_ERROR, &error, &size) < 0 || error != 0;
  if (!is_broken_) out_.to_guest.send("!");
  is_connecting_ = false;
}

void Connection::read_guest(bool has_hung_up) {
  if (guest_.has_ended) {
    guest_.is_shut = guest_.is_shut || has_hung_up;
    return;
  }
  if (!wants_guest()) return;
  const std::optional<std::string_view> data = receive_from(guest_.socket, is_broken_);
  if (!data || is_broken_) return;
  guest_.has_ended = data->empty();
  data->empty() ? session_.on_guest_end() : session_.from_guest(*data);
}

void Connection::read_server() {
  const std::optional<std::string_view> data = receive_from(server_.socket, is_broken_);
  if (!data || is_broken_) return;
  server_.has_ended = data->empty();
  data->empty() ? session_.on_server_end() : session_.from_server(*data);
}

// A peer that takes no more may still have sent something.
void Connection::write_to(Peer& peer, Direction& output) {
  if (!peer.is_shut && !output.bytes.empty()) {
    const ssize_t sent =
        send(peer.socket.get(), output.bytes.view().data(), output.bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent > 0) output.bytes.consume(sent);
    peer.is_shut = sent < 0 && errno != EAGAIN;
  }
  if (!peer.is_shut && output.ended && output.bytes.empty()) {
    shutdown(peer.socket.get(), SHUT_WR);
    peer.is_shut = true;
  }
  if (peer.is_shut) output.bytes.clear();
}

bool Connection::write() {
  if (is_broken_) out_.to_server.bytes.clear();
  write_to(guest_, out_.to_guest);
  if (is_broken_) return !out_.to_guest.bytes.empty();
  write_to(server_, out_.to_server);
  return !guest_.has_ended || !guest_.is_shut || !out_.to_server.bytes.empty();
}

}  // namespace sandpool::network::proxy
