#include "network/firewall.h"

#include <linux/rtnetlink.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <cstring>

#include "core/logs/audit.h"
#include "protocol/ethernet.h"

namespace sandpool::network {
namespace {

/// Whether the host's routes lead anywhere but to another single host. In doubt, they do.
bool is_own(const Address& address) {
  const std::string_view bytes = address.wire();
  struct {
    nlmsghdr header;
    rtmsg route;
    rtattr to;
    std::array<char, 16> address;
  } message{
      {static_cast<uint32_t>(NLMSG_LENGTH(sizeof(rtmsg) + RTA_LENGTH(bytes.size()))), RTM_GETROUTE, NLM_F_REQUEST},
      {static_cast<uint8_t>(address.is_v4() ? AF_INET : AF_INET6), static_cast<uint8_t>(8 * bytes.size())},
      {static_cast<uint16_t>(RTA_LENGTH(bytes.size())), RTA_DST}};
  bytes.copy(message.address.data(), bytes.size());
  const Fd kernel(socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE));
  if (send(kernel.get(), &message, message.header.nlmsg_len, 0) < 0 ||
      recv(kernel.get(), &message, sizeof message, 0) < 0)
    return true;
  if (message.header.nlmsg_type == RTM_NEWROUTE) return message.route.rtm_type != RTN_UNICAST;
  int error = 0;
  std::memcpy(&error, &message.route, sizeof error);
  return error != -ENETUNREACH && error != -EHOSTUNREACH;
}

Destination destination(const Address& address, std::optional<uint16_t> port, std::vector<std::string> names) {
  return {address, port, std::move(names), !is_closed({address}) && is_own(address)};
}

std::string address_in_guest(const Address& address) {
  const std::string text = address.text();
  return text == "127.0.0.1" ? protocol::ethernet::kRouter : text == "::1" ? protocol::ethernet::kRouter6 : text;
}

bool allows_address(const NetworkRules& sites) { return !sites.empty() && sites[0].name == kAnyName; }

/// QUIC's name is not checked, and its clients fall back on TCP.
std::string_view refusal_of_datagrams(const Dial& wanted, const NetworkRules& sites) {
  if (allows_address(sites)) return "";
  if (std::ranges::all_of(sites, &NetworkRule::is_narrowed)) return "its rules allow only some HTTP requests";
  return wanted.kind == Dial::quic || wanted.port == 443 ? "QUIC needs a rule for the address; use TCP" : "";
}

}  // namespace

DnsHistory::DnsHistory(const std::vector<std::string>& lines) {
  for (const std::string& line : lines) {
    const size_t space = line.find(' ');
    if (const auto address = Address::parse(line.substr(0, space))) add(*address, line.substr(space + 1));
  }
}

std::vector<std::string> DnsHistory::latest(size_t most) const {
  std::deque<std::string> lines;
  for (auto address = order_.rbegin(); address != order_.rend() && lines.size() < most; ++address) {
    for (const std::string& name : names_.at(*address)) lines.push_front(cat(address->text(), " ", name));
  }
  return {lines.begin(), lines.end()};
}

bool DnsHistory::add(const Address& address, const std::string& name) {
  std::vector<std::string>& names = names_[address];
  if (names.empty()) order_.push_back(address);
  const bool is_new = std::erase(names, name) == 0;
  if (names.size() == kMostNamesEach) names.erase(names.begin());
  names.push_back(name);
  if (order_.size() <= kMostAddresses) return is_new;
  names_.erase(order_.front());
  order_.pop_front();
  return is_new;
}

std::vector<std::string> DnsHistory::names_of(const Address& address) const {
  const auto found = names_.find(address);
  return found != names_.end() ? found->second : std::vector<std::string>();
}

void RefusalLog::add(const std::string& target) {
  std::erase_if(latest, [&](const auto& one) { return one.second == target; });
  if (latest.size() == kMost) latest.pop_front();
  latest.emplace_back(++count, target);
}

std::vector<std::string> RefusalLog::since(uint64_t earlier_count) const {
  std::vector<std::string> targets;
  for (const auto& [when, target] : latest) {
    if (when > earlier_count) targets.push_back(target);
  }
  return targets;
}

bool Firewall::expects_proxy() const {
  return !settings_.secrets.empty() || !settings_.headers.empty() ||
         std::ranges::any_of(settings_.rules, [](const NetworkRule& rule) { return !rule.name.empty(); });
}

std::vector<const ProxySecret*> Firewall::secrets() const {
  std::vector<const ProxySecret*> found;
  for (const std::string& name : settings_.secrets) {
    if (const ProxySecret* secret = keyring() != nullptr ? keyring()->find(name) : nullptr) found.push_back(secret);
  }
  return found;
}

ProxySettings Firewall::proxy_settings() const {
  ProxySettings given{keyring() != nullptr ? keyring()->file().authority : ""};
  for (const ProxySecret* secret : secrets()) given.secrets.push_back(*secret);
  if (keyring() != nullptr) add_headers(settings_.headers, *keyring(), given);
  return given;
}

void Firewall::note(const ProxyReport& report) {
  const std::string target = printable(report.target);
  if (report.why) return note_refusal(target, printable(*report.why), *report.why != kNotAllowed);
  audit::record("secret_used", settings_.owner,
                {{"sandbox", settings_.sandbox}, {"secret", printable(report.secret.value_or(""))}, {"to", target}});
}

std::optional<NewConnection> Firewall::for_proxy(const Destination& to, const NetworkRules& sites) const {
  NewConnection connection{to.address.text(), address_in_guest(to.address), to.port.value(), to.names};
  for (const NetworkRule& site : sites) connection.sites.push_back({site.name, site.methods, site.path});
  const auto is_for_it = [&](const ProxySecret* secret) {
    return std::ranges::any_of(secret->hosts, [&](const SecretHost& host) { return connection.leads_to(host); });
  };
  const auto sets_headers = [&](const ProxyHeaders& rule) { return connection.leads_to(rule.host); };
  if (allows_address(sites) && std::ranges::none_of(secrets(), is_for_it) &&
      std::ranges::none_of(settings_.headers, sets_headers))
    return {};
  return connection;
}

Firewall::Dialled Firewall::dial(const Dial& wanted) {
  const Address& address = wanted.address;
  const Destination to = destination(address, wanted.port, settings_.resolved->names_of(address));
  const bool stream = wanted.kind == Dial::stream;
  const NetworkRules sites = sites_allowed(settings_.rules, host_.ceiling(), to);
  std::string_view why = refusal_to_reach(settings_.rules, host_.ceiling(), to);
  if (why.empty() && !stream) why = refusal_of_datagrams(wanted, sites);
  if (!why.empty()) {
    const std::string number = address.is_v4() ? address.text() : cat("[", address.text(), "]");
    note_refusal(cat(to.names.empty() ? number : to.names.back(), ":", wanted.port), why);
    return {ECONNREFUSED};
  }
  const sockaddr_storage peer = address.with_port(wanted.port);
  Fd made(::socket(peer.ss_family, (stream ? SOCK_STREAM : SOCK_DGRAM) | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!made) return {errno};
  // libslirp expects these, and may not set them itself.
  const auto turn_on = [&, on = 1](int level, int option) { setsockopt(made.get(), level, option, &on, sizeof on); };
  if (stream) {
    turn_on(IPPROTO_TCP, TCP_NODELAY);
    turn_on(SOL_SOCKET, SO_OOBINLINE);
  } else {
    address.is_v4() ? turn_on(IPPROTO_IP, IP_RECVERR) : turn_on(IPPROTO_IPV6, IPV6_RECVERR);
  }
  if (connect(made.get(), reinterpret_cast<const sockaddr*>(&peer), sizeof peer) < 0 && errno != EINPROGRESS)
    return {errno};
  return {0, std::move(made), stream ? for_proxy(to, sites) : std::nullopt};
}

io::Task<Found> Firewall::look_up(Lookup wanted) {
  const std::string asked(wanted.name.data(), strnlen(wanted.name.data(), wanted.name.size()));
  const std::string name = host_name(asked);
  Found found{wanted.id, Found::unknown};
  if (const std::string_view why = refusal_to_resolve(settings_.rules, host_.ceiling(), name); !why.empty()) {
    note_refusal(printable(asked), why);
    co_return found;
  }
  if (lookups_.waiting() + kLookupsAtOnce >= kMostLookups) co_return Found{wanted.id, Found::failed};
  const TimePoint began = Clock::now();
  const io::Permit permit = co_await lookups_.acquire();
  Result<std::vector<Address>> addresses = co_await host_.resolve(settings_.owner, name, began).result();
  if (!addresses.ok()) co_return Found{wanted.id, Found::failed};
  admit(name, addresses.value(), wanted.version, found);
  co_return found;
}

// A guest does not even learn an address that it may not reach.
void Firewall::admit(const std::string& name, const std::vector<Address>& addresses, uint32_t version, Found& found) {
  std::string_view why;
  bool has_news = false;
  for (const Address& address : addresses) {
    if (found.count == found.addresses.size()) break;
    why = refusal_to_reach(settings_.rules, host_.ceiling(), destination(address, {}, {name}));
    if (!why.empty()) continue;
    found.outcome = Found::exists;
    if (version != (address.is_v4() ? 4 : 6)) continue;
    found.addresses.at(found.count++) = address;
    has_news = settings_.resolved->add(address, name) || has_news;
  }
  if (has_news && settings_.on_resolved) settings_.on_resolved();
  if (found.outcome != Found::exists && !why.empty()) note_refusal(name, why);
}

void Firewall::note_refusal(const std::string& target, std::string_view why, bool explains) {
  settings_.refused->add(explains ? cat(target, " (", why, ")") : target);
  if (elapsed(logged_since_) >= std::chrono::minutes(1)) {
    logged_.clear();
    logged_since_ = Clock::now();
  }
  if (logged_.size() == kMostLogged || !logged_.insert(target).second) return;
  log::info("network refused", {{"sandbox", settings_.sandbox}, {"to", target}, {"why", why}});
  audit::record("network_refused", settings_.owner, {{"sandbox", settings_.sandbox}, {"to", target}});
  if (settings_.on_refusal) settings_.on_refusal(target, why);
}

}  // namespace sandpool::network
