// The daemon's end of a sandbox's proxy: it gives that its secrets and its connections, and hears its reports.
#pragma once

#include "network/firewall.h"

namespace sandpool::network {

class ProxyLink {
 public:
  /// It starts a proxy unless one has `survived`. Connections wait for that in its socket.
  ProxyLink(HostNetwork& host, Firewall& firewall, const HelperSupervision& supervision,
            std::shared_ptr<Proxy> survived, std::function<void(const Error&)> on_ended);
  ProxyLink(const ProxyLink&) = delete;
  ProxyLink& operator=(const ProxyLink&) = delete;
  ~ProxyLink();

  /// Gives the socket that the network helper gets in place of `server`. Throws Failure if the proxy is far behind.
  Fd put_in_front_of(const Fd& server, NewConnection connection);

 private:
  io::Task<> start(HostNetwork& host, HelperSupervision supervision, Fd their_control);
  void send_settings();
  void hear_report();

  Firewall& firewall_;
  std::function<void(const Error&)> on_ended_;
  std::shared_ptr<Proxy> process_;
  std::optional<io::Watch> control_;
  io::Gate tasks_;
};

}  // namespace sandpool::network
