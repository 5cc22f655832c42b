// `connect`: a TCP connection to a port on the guest's loopback, with the call's streams as its two directions.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/byte_queue.h"
#include "core/text.h"
#include "guest/ops.h"
#include "protocol/ops/interaction.h"

namespace sandpool::guest {
namespace {

/// Less than a segment, so that no short tail is split off. gVisor rounds its window down, drops a segment that lies
/// in the last 127 bytes, and then ignores its sender's acknowledgements: a server that is blocked in a write stays so.
constexpr size_t kLargestSend = 32 * kKiB;

class ConnectCall final : public Call {
 public:
  ConnectCall(Id id, const protocol::Connect& request) : Call(id), port_(request.port) {}

 private:
  void on_start() override { dial(AF_INET); }

  // "localhost" means ::1 to some servers, and they listen only there.
  void dial(int family) {
    family_ = family;
    const auto port = htons(static_cast<uint16_t>(port_));
    const sockaddr_in four{.sin_family = AF_INET, .sin_port = port, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    const sockaddr_in6 six{.sin6_family = AF_INET6, .sin6_port = port, .sin6_addr = in6addr_loopback};
    Fd handle(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (!handle) return not_connected(errno);
    const int on = 1;
    setsockopt(handle.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    const int result = family == AF_INET ? connect(handle.get(), reinterpret_cast<const sockaddr*>(&four), sizeof four)
                                         : connect(handle.get(), reinterpret_cast<const sockaddr*>(&six), sizeof six);
    if (result < 0 && errno != EINPROGRESS) return not_connected(errno);
    socket_.emplace(std::move(handle), [this] { connected_ ? pump() : on_dialled(); });
    socket_->want(false, true);
  }

  void not_connected(int error) {
    if (family_ == AF_INET && error == ECONNREFUSED) return dial(AF_INET6);
    if (family_ == AF_INET) return end(errno_error(cat("cannot connect to port ", port_), error));
    end({Code::not_found, cat("nothing listens on port ", port_, " of the sandbox's loopback; start the server first"),
         "ECONNREFUSED"});
  }

  void on_dialled() {
    int error = 0;
    socklen_t size = sizeof error;
    getsockopt(socket_->fd(), SOL_SOCKET, SO_ERROR, &error, &size);
    if (error != 0) return not_connected(error);
    connected_ = true;
    grant_input(protocol::guest::kMaxInputWindow);
    pump();
  }

  void on_input(std::string_view data) override {
    unsent_.append(data);
    pump();
  }

  void on_input_end() override {
    input_ended_ = true;
    pump();
  }

  void on_room() override { pump(); }

  void pump() {
    if (!connected_ || !socket_) return;
    send_some();
    const bool wants_more = receive_some();
    if (ended()) return socket_.reset();
    // What a server says before it refuses the rest of a request is passed on first.
    if (output_ended_ && send_error_ != 0) return end(errno_error("the connection has ended", send_error_));
    if (output_ended_ && shut_) return finish(protocol::to_map(carried_));
    socket_->want(wants_more, !unsent_.empty());
  }

  void send_some() {
    while (!unsent_.empty() && send_error_ == 0) {
      const ssize_t sent =
          send(socket_->fd(), unsent_.view().data(), std::min(unsent_.size(), kLargestSend), MSG_NOSIGNAL);
      if (sent < 0 && errno != EAGAIN) send_error_ = errno;
      if (sent <= 0) break;
      unsent_.consume(sent);
      carried_.sent += sent;
    }
    if (carried_.sent - credited_ >= protocol::guest::kMaxInputWindow / 2)
      grant_input(carried_.sent - std::exchange(credited_, carried_.sent));
    if (send_error_ != 0) unsent_.clear();
    if (input_ended_ && unsent_.empty() && !std::exchange(shut_, true)) shutdown(socket_->fd(), SHUT_WR);
  }

  /// Returns whether there is room for more.
  bool receive_some() {
    if (output_ended_) return false;
    int waiting = 0;
    ioctl(socket_->fd(), FIONREAD, &waiting);
    const std::span<char> buffer = room(std::max(waiting, 1));
    if (buffer.empty()) return false;
    const ssize_t got = read(socket_->fd(), buffer.data(), buffer.size());
    if (got < 0 && errno != EAGAIN) fail(errno_error("the connection has ended", errno));
    if (got < 0) return true;
    carried_.received += got;
    output_ended_ = got == 0;
    emit("data", {buffer.data(), static_cast<size_t>(got)});
    return !output_ended_;
  }

  void end(const Error& error) {
    socket_.reset();
    fail(error);
  }

  uint64_t port_;
  int family_ = AF_INET;
  std::optional<Poll> socket_;
  ByteQueue unsent_;
  protocol::Carried carried_;
  uint64_t credited_ = 0;
  int send_error_ = 0;
  bool connected_ = false;
  bool input_ended_ = false;
  bool output_ended_ = false;
  bool shut_ = false;
};

}  // namespace

void add_tunnel_op(Calls& calls) { calls.open<protocol::Connect, ConnectCall>("connect"); }

}  // namespace sandpool::guest
