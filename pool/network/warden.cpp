#include "pool/network/warden.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <cstring>

#include "core/audit.h"

namespace sandpool::pool {
namespace {

using vmm::network::Found;

/// Only to an address of its own can a host send from that address. No packet leaves. In doubt, it is the host's.
bool is_own(const Address& address) {
  const sockaddr_storage any_port = address.with_port(0);
  const sockaddr_storage some_port = address.with_port(9);
  const Fd probe(socket(any_port.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!probe) return errno != EAFNOSUPPORT;
  if (bind(probe.get(), reinterpret_cast<const sockaddr*>(&any_port), sizeof any_port) < 0)
    return errno != EADDRNOTAVAIL;
  return connect(probe.get(), reinterpret_cast<const sockaddr*>(&some_port), sizeof some_port) == 0 ||
         (errno != ENETUNREACH && errno != EINVAL);
}

Destination destination(const Address& address, std::optional<uint16_t> port, std::vector<std::string> names) {
  return {address, port, std::move(names), !is_closed({address}) && is_own(address)};
}

}  // namespace

void Resolved::add(const Address& address, const std::string& name) {
  if (!pairs_.emplace(address, name).second) return;
  order_.emplace_back(address, name);
  if (order_.size() <= kMost) return;
  pairs_.erase(order_.front());
  order_.pop_front();
}

std::vector<std::string> Resolved::names_of(const Address& address) const {
  std::vector<std::string> names;
  for (auto pair = pairs_.lower_bound({address, ""}); pair != pairs_.end() && pair->first == address; ++pair)
    names.push_back(pair->second);
  return names;
}

int Warden::dial(const vmm::network::Dial& wanted, Fd& socket) {
  const Address& address = wanted.address;
  const Destination to = destination(address, wanted.port, ward_.resolved->names_of(address));
  if (const std::string_view why = refusal_to_reach(ward_.rules, networks_.ceiling(), to); !why.empty()) {
    note_refusal(cat(address.is_v4() ? address.text() : cat("[", address.text(), "]"), ":", wanted.port), why);
    return ECONNREFUSED;
  }
  const sockaddr_storage peer = address.with_port(wanted.port);
  const bool stream = wanted.datagrams == 0;
  Fd made(::socket(peer.ss_family, (stream ? SOCK_STREAM : SOCK_DGRAM) | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!made) return errno;
  // libslirp expects these, and may not set them itself.
  const auto turn_on = [&, on = 1](int level, int option) { setsockopt(made.get(), level, option, &on, sizeof on); };
  if (stream) {
    turn_on(IPPROTO_TCP, TCP_NODELAY);
    turn_on(SOL_SOCKET, SO_OOBINLINE);
  } else {
    address.is_v4() ? turn_on(IPPROTO_IP, IP_RECVERR) : turn_on(IPPROTO_IPV6, IPV6_RECVERR);
  }
  if (connect(made.get(), reinterpret_cast<const sockaddr*>(&peer), sizeof peer) < 0 && errno != EINPROGRESS)
    return errno;
  socket = std::move(made);
  return 0;
}

void Warden::look_up(const vmm::network::Lookup& wanted, const std::function<void(const Found&)>& done) {
  const std::string asked(wanted.name.data(), strnlen(wanted.name.data(), wanted.name.size()));
  const std::string name = host_name(asked);
  if (const std::string_view why = refusal_to_resolve(ward_.rules, networks_.ceiling(), name); !why.empty()) {
    note_refusal(printable(asked), why);
    return done({wanted.id, Found::unknown});
  }
  if (open_lookups_ == vmm::network::kMostLookups) return done({wanted.id, Found::failed});
  ++open_lookups_;
  networks_.resolve(ward_.owner, name, lifetime_.watch())
      .then(lifetime_.guard([=, this](Result<std::vector<Address>> addresses) {
        --open_lookups_;
        Found found{wanted.id, addresses.ok() ? Found::unknown : Found::failed};
        if (addresses.ok()) admit(name, addresses.value(), wanted.version, found);
        done(found);
      }));
}

// A guest does not even learn an address that it may not reach.
void Warden::admit(const std::string& name, const std::vector<Address>& addresses, uint32_t version, Found& found) {
  std::string_view why;
  for (const Address& address : addresses) {
    if (found.count == found.addresses.size()) break;
    why = refusal_to_reach(ward_.rules, networks_.ceiling(), destination(address, {}, {name}));
    if (!why.empty()) continue;
    found.outcome = Found::exists;
    if (version != (address.is_v4() ? 4 : 6)) continue;
    found.addresses.at(found.count++) = address;
    ward_.resolved->add(address, name);
  }
  if (found.outcome != Found::exists && !why.empty()) note_refusal(name, why);
}

void Warden::note_refusal(const std::string& target, std::string_view why) {
  if (elapsed(logged_since_) >= std::chrono::minutes(1)) {
    logged_.clear();
    logged_since_ = Clock::now();
  }
  if (logged_.size() == kMostLogged || !logged_.insert(target).second) return;
  log::info("network refused", {{"sandbox", ward_.sandbox}, {"to", target}, {"why", why}});
  audit::record("network_refused", ward_.owner, {{"sandbox", ward_.sandbox}, {"to", target}});
  if (ward_.on_refusal) ward_.on_refusal(target, why);
}

}  // namespace sandpool::pool
