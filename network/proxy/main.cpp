// sandpool-proxy: checks the names and requests on one guest's connections, and puts its secrets into them.
//
// It has no network of its own, and the guest's network helper never gets the sockets that it checks. So if it ends,
// those connections end too. With the argument `authority`, it only prints a new authority.
#include <sys/socket.h>
#include <unistd.h>

#include <cstdio>
#include <list>

#include "core/error.h"
#include "network/descriptors.h"
#include "network/proxy/certificates.h"
#include "network/proxy/connection.h"
#include "protocol/codec.h"

namespace sandpool::network::proxy {
namespace {

class Proxy {
 public:
  /// Returns false if the daemon has gone, and no other will come.
  bool step() {
    const bool has_reports = !sandbox_.reports.empty();
    watched_ = {has_daemon_ ? pollfd{kControlFd, static_cast<short>(POLLIN | (has_reports ? POLLOUT : 0)), 0}
                            : pollfd{kProxyHandoverFd, POLLIN, 0}};
    for (const Connection& connection : connections_)
      std::ranges::copy(connection.wanted(), std::back_inserter(watched_));
    if (poll(watched_.data(), watched_.size(), -1) < 0) return errno == EINTR;
    // First, so that a secret which has changed is not used again.
    if (watched_[0].revents != 0) {
      if (!has_daemon_ && !meet_next_daemon()) return false;
      hear_daemon();
    }
    auto connection = connections_.begin();
    for (size_t i = 1; i < watched_.size(); i += 2) {
      bool goes_on = true;
      if (watched_[i].revents != 0 || watched_[i + 1].revents != 0) {
        connection->read(watched_[i].revents, watched_[i + 1].revents);
        send_reports();  // before the guest hears of a refusal, and its command ends
        goes_on = connection->write();
      }
      connection = goes_on ? std::next(connection) : connections_.erase(connection);
    }
    send_reports();
    return true;
  }

 private:
  bool meet_next_daemon() {
    const Received got = receive_with_descriptors(kProxyHandoverFd, buffer_, 0);
    has_daemon_ = got.descriptors.size() == 1 && dup2(got.descriptors[0].get(), kControlFd) >= 0;
    return has_daemon_;
  }

  void hear_daemon() {
    while (has_daemon_) {
      Received got = receive_with_descriptors(kControlFd, buffer_, MSG_DONTWAIT);
      if (got.size < 0 && errno == EAGAIN) return;
      has_daemon_ = got.size > 0;
      if (got.size == 1) {
        const Fd& file = got.descriptors.at(0);
        std::string bytes(size_of(file), '\0');
        sandbox_.configure(protocol::from_map<ProxySettings>(protocol::decode(read_at(file, 0, bytes, "settings"))));
      } else if (got.descriptors.size() == 2 && connections_.size() < kMostConnections) {
        connections_.emplace_back(
            sandbox_, protocol::from_map<NewConnection>(protocol::decode({buffer_.data(), size_t(got.size)})),
            std::move(got.descriptors[0]), std::move(got.descriptors[1]));
      }
    }
  }

  void send_reports() {
    for (; has_daemon_ && !sandbox_.reports.empty(); sandbox_.reports.pop_front()) {
      std::string bytes;
      protocol::encode(protocol::to_map(sandbox_.reports.front()), bytes);
      if (send(kControlFd, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL) < 0 && errno != EMSGSIZE) return;
    }
  }

  /// Each takes two descriptors, and new settings always need one.
  static constexpr size_t kMostConnections = 1016;

  SandboxState sandbox_;
  std::list<Connection> connections_;
  std::vector<pollfd> watched_;
  std::array<char, kLargestProxyMessage> buffer_;
  bool has_daemon_ = true;
};

}  // namespace
}  // namespace sandpool::network::proxy

int main(int argc, char** argv) {
  using namespace sandpool::network;
  try {
    if (argc == 2 && std::string_view(argv[1]) == "authority") {
      sandpool::write_all(STDOUT_FILENO, proxy::make_authority(), "stdout");
      return 0;
    }
    int type = 0;
    socklen_t size = sizeof type;
    if (getsockopt(kProxyHandoverFd, SOL_SOCKET, SO_TYPE, &type, &size) < 0) {
      std::fputs("sandpool-proxy is a part of sandpoold. Do not run it by hand.\n", stderr);
      return 2;
    }
    static proxy::Proxy proxy;
    while (proxy.step()) {
    }
    return 0;
  } catch (const std::exception& exception) {
    std::fprintf(stderr, "%s\n", exception.what());
    return 1;
  }
}
