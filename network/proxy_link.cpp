#include "network/proxy_link.h"

#include "io/files.h"
#include "io/unix_socket.h"
#include "protocol/codec.h"

namespace sandpool::network {
namespace {

constexpr size_t kLargestReport = 2 * kKiB;
constexpr size_t kMostLastReports = 4096;

template <protocol::Message Message>
std::string encoded(Message message) {
  std::string bytes;
  protocol::encode(protocol::to_map(std::move(message)), bytes);
  return bytes;
}

/// Nothing if there is none yet. Throws if there never will be.
std::optional<ProxyReport> receive_report(int socket) {
  std::array<char, kLargestReport> bytes{};
  const ssize_t got = recv(socket, bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (got < 0 && errno == EAGAIN) return {};
  if (got <= 0) throw Failure(Code::unavailable, "sandpool-proxy has ended");
  return protocol::from_map<ProxyReport>(protocol::decode({bytes.data(), static_cast<size_t>(got)}));
}

}  // namespace

ProxyLink::ProxyLink(HostNetwork& host, Firewall& firewall, const HelperSupervision& supervision,
                     std::shared_ptr<Proxy> survived, std::function<void(const Error&)> on_ended)
    : firewall_(firewall), on_ended_(std::move(on_ended)), process_(std::move(survived)), tasks_(host.loop()) {
  auto [ours, theirs] = process_ ? std::pair(std::move(process_->control), Fd()) : message_pair();
  control_.emplace(host.loop(), std::move(ours), [this] { hear_report(); });
  send_settings();
  if (!process_) tasks_.spawn(start(host, supervision, std::move(theirs)));
  if (Keyring* keyring = firewall_.keyring()) keyring->watchers[this] = [this] { send_settings(); };
}

// The audit log must have the uses of secrets that are still on their way.
ProxyLink::~ProxyLink() {
  if (Keyring* keyring = firewall_.keyring()) keyring->watchers.erase(this);
  try {
    for (size_t count = 0; control_ && count < kMostLastReports; ++count) {
      const std::optional<ProxyReport> report = receive_report(control_->fd());
      if (!report) break;
      if (!report->why) firewall_.note(*report);
    }
  } catch (const std::exception&) {
    // It has no more to say.
  }
}

io::Task<> ProxyLink::start(HostNetwork& host, HelperSupervision supervision, Fd their_control) {
  Result<std::shared_ptr<Proxy>> started = co_await host.start_proxy(std::move(supervision), their_control).result();
  if (started.ok()) {
    process_ = std::move(started.value());
  } else {
    on_ended_(started.error());
  }
}

// A proxy that cannot be told of a change must end.
void ProxyLink::send_settings() {
  try {
    const Fd file = io::memory_file("settings");
    write_all(file.get(), encoded(firewall_.proxy_settings()), "the proxy's settings");
    io::send_with_fds(control_.value().fd(), "!", std::array{file.get()});
  } catch (const Failure& failure) {
    if (process_) process_->child->signal(SIGKILL);
    on_ended_(failure.error());
  }
}

Fd ProxyLink::put_in_front_of(const Fd& server, NewConnection connection) {
  auto [for_helper, for_proxy] = io::socket_pair();
  set_nonblocking(for_helper.get());
  const int on = 1;
  setsockopt(for_proxy.get(), SOL_SOCKET, SO_OOBINLINE, &on, sizeof on);
  io::send_with_fds(control_.value().fd(), encoded(std::move(connection)), std::array{for_proxy.get(), server.get()});
  return std::move(for_helper);
}

void ProxyLink::hear_report() {
  try {
    if (const auto report = receive_report(control_.value().fd())) firewall_.note(*report);
  } catch (const Failure& failure) {
    const bool has_ended = failure.error().code == Code::unavailable;
    on_ended_(has_ended ? failure.error() : Error{Code::unavailable, "sandpool-proxy broke its protocol"});
  }
}

}  // namespace sandpool::network
