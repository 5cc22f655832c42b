#include "client/forward.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <deque>
#include <list>

#include "core/text.h"

namespace sandpool {
namespace {

// For all connections together, these stay within what the daemon holds for one client.
constexpr size_t kPiece = 64 * kKiB;
constexpr size_t kPiecesInFlight = 3;
constexpr uint64_t kWindow = 1 * kMiB;

/// One connection. Neither direction waits for the other, and neither for another connection.
class Carrier {
 public:
  Carrier(Client& client, const std::string& sandbox, uint16_t port, Fd socket)
      : client_(client),
        socket_(std::move(socket)),
        request_(client.submit("connect", {{"sandbox", sandbox}, {"port", uint64_t{port}}, {"window", kWindow}},
                               [this](std::string_view /*event*/, std::string_view data) {
                                 unwritten_.append(data);
                                 output_ended_ = data.empty();
                               })) {
    const int on = 1;
    setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  }
  Carrier(const Carrier&) = delete;
  Carrier& operator=(const Carrier&) = delete;

  ~Carrier() {
    for (const Client::RequestId send : sends_) client_.forget(send);
    if (answered_) return;
    client_.forget(request_);
    client_.forget(client_.submit("cancel", {{"request", request_}}));
  }

  pollfd interest() const {
    const auto events = static_cast<short>((wants_input() ? POLLIN : 0) | (unwritten_.empty() ? 0 : POLLOUT));
    return {events != 0 ? socket_.get() : -1, events, 0};
  }

  /// Returns false once it is over.
  bool proceed(bool ready) {
    while (!sends_.empty() && client_.done(sends_.front())) {
      client_.forget(sends_.front());
      sends_.pop_front();
    }
    if (!answered_ && client_.done(request_)) {
      answered_ = true;
      try {
        client_.wait(request_);
      } catch (const Failure& failure) {
        error_ = failure.error();
      }
    }
    if (!write_some() || (ready && wants_input() && !read_some())) return false;
    if (!answered_ || !unwritten_.empty()) return true;
    // A reset tells the peer that what it has may not be the whole.
    const linger at_once{1, 0};
    if (error_ && !output_ended_) setsockopt(socket_.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    return false;
  }

  /// A server that has said all and then hangs up on the rest of a request is nobody's fault.
  std::optional<Error> error() const { return output_ended_ ? std::nullopt : error_; }

 private:
  bool wants_input() const { return !input_ended_ && !answered_ && sends_.size() < kPiecesInFlight; }

  bool read_some() {
    std::string data(kPiece, '\0');
    const ssize_t got = recv(socket_.get(), data.data(), data.size(), 0);
    if (got < 0) return errno == EAGAIN || errno == EINTR;
    data.resize(got);
    input_ended_ = got == 0;
    protocol::Map fields{{"request", request_}, {"eof", input_ended_}};
    fields.emplace_back("data", protocol::Bytes{std::move(data)});
    sends_.push_back(client_.submit("send", std::move(fields)));
    return true;
  }

  bool write_some() {
    if (!unwritten_.empty()) {
      const ssize_t sent = send(socket_.get(), unwritten_.view().data(), unwritten_.size(), MSG_NOSIGNAL);
      if (sent < 0) return errno == EAGAIN || errno == EINTR;
      unwritten_.consume(sent);
      if ((owed_ += sent) >= kWindow / 2 && !answered_)
        client_.forget(client_.submit("credit", {{"request", request_}, {"bytes", std::exchange(owed_, 0)}}));
    }
    if (output_ended_ && unwritten_.empty() && !std::exchange(shut_, true)) shutdown(socket_.get(), SHUT_WR);
    return true;
  }

  Client& client_;
  Fd socket_;
  Client::RequestId request_;
  std::deque<Client::RequestId> sends_;
  ByteQueue unwritten_;
  uint64_t owed_ = 0;
  std::optional<Error> error_;
  bool input_ended_ = false;
  bool output_ended_ = false;
  bool shut_ = false;
  bool answered_ = false;
};

bool ends_all(const Error& error) {
  return error.errno_name.empty() &&
         (error.code == Code::not_found || error.code == Code::sandbox_lost || error.code == Code::unsupported);
}

}  // namespace

std::pair<Fd, uint16_t> listen_on_loopback(uint16_t port) {
  Fd listener(check(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "cannot make a socket"));
  const int on = 1;
  setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  auto* any = reinterpret_cast<sockaddr*>(&address);
  check(bind(listener.get(), any, size), "cannot listen on port", cat(port));
  check(listen(listener.get(), SOMAXCONN), "cannot listen on port", cat(port));
  check(getsockname(listener.get(), any, &size), "cannot name a socket");
  return {std::move(listener), ntohs(address.sin_port)};
}

void forward_port(Client& client, const std::string& sandbox, uint16_t port, const Fd& listener, int stop_fd,
                  const std::function<void(const Error&)>& on_error) {
  set_nonblocking(listener.get());
  std::list<Carrier> carriers;
  size_t most = kMostForwarded;
  while (true) {
    std::vector<pollfd> watched{{stop_fd, POLLIN, 0}, {carriers.size() < most ? listener.get() : -1, POLLIN, 0}};
    for (const Carrier& carrier : carriers) watched.push_back(carrier.interest());
    client.step(watched);
    if (watched[0].revents != 0) return;
    auto state = watched.begin() + 2;
    carriers.remove_if([&](Carrier& carrier) {
      if (carrier.proceed((state++)->revents != 0)) return false;
      if (const auto error = carrier.error()) ends_all(*error) ? throw Failure(*error) : on_error(*error);
      most = kMostForwarded;
      return true;
    });
    if (watched[1].revents == 0) continue;
    Fd socket(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (socket) {
      carriers.emplace_back(client, sandbox, port, std::move(socket));
    } else if (errno == EMFILE || errno == ENFILE) {
      if (carriers.empty()) check(-1, "cannot accept a connection");
      most = carriers.size();
    }
  }
}

}  // namespace sandpool
