// Applies one sandbox's rules: every socket and every address that its helper gets comes from here.
#pragma once

#include <deque>
#include <set>

#include "network/header_rules.h"
#include "network/host_network.h"
#include "network/questions.h"

namespace sandpool::network {

/// The latest answers that a sandbox has had. They outlast its machine, whose programs may remember them.
class DnsHistory {
 public:
  static constexpr size_t kMostAddresses = 4096;
  static constexpr size_t kMostNamesEach = 16;

  DnsHistory() = default;
  /// From what `latest` gave.
  explicit DnsHistory(const std::vector<std::string>& lines);

  /// Returns whether that is news.
  bool add(const Address& address, const std::string& name);
  /// Each is an address, a space and a name.
  std::vector<std::string> latest(size_t most) const;
  std::vector<std::string> names_of(const Address& address) const;

 private:
  std::map<Address, std::vector<std::string>> names_;
  std::deque<Address> order_;
};

/// What a sandbox was last refused, for its client.
struct RefusalLog {
  static constexpr size_t kMost = 8;

  uint64_t count = 0;
  /// Different ones, each with the count at its latest time.
  std::deque<std::pair<uint64_t, std::string>> latest;

  void add(const std::string& target);
  std::vector<std::string> since(uint64_t earlier_count) const;
};

class Firewall {
 public:
  /// Of a sandbox's refusals, this many different ones are logged in a minute.
  static constexpr size_t kMostLogged = 60;
  static constexpr size_t kLookupsAtOnce = 4;

  struct Settings {
    std::string sandbox;
    Owner owner;
    NetworkRules rules;
    std::shared_ptr<DnsHistory> resolved = std::make_shared<DnsHistory>();
    std::shared_ptr<RefusalLog> refused = std::make_shared<RefusalLog>();
    /// Also hears of each refusal that is logged. Optional.
    std::function<void(const std::string& target, std::string_view why)> on_refusal;
    /// `resolved` has grown, and the guest is about to hear of that. Optional.
    io::Callback on_resolved;
    /// Even with no rules, the guest gets an interface, so that the addresses which it dials are known.
    bool reports_addresses = false;
    /// Its owner's, if any of its TLS may be opened.
    std::shared_ptr<Keyring> keyring;
    protocol::Strings secrets;
    std::vector<ProxyHeaders> headers;
    /// Its own limit, beside the operator's.
    uint64_t bandwidth = UINT64_MAX;
    std::shared_ptr<Traffic> traffic = std::make_shared<Traffic>();

    bool needs_interface() const { return !rules.empty() || reports_addresses; }
  };

  Firewall(HostNetwork& host, Settings settings) : host_(host), settings_(std::move(settings)) {}

  struct Dialled {
    int error = 0;  ///< An errno.
    Fd socket;      ///< It does not block, and may still be connecting.
    /// If this is set, only the proxy may have the socket.
    std::optional<NewConnection> for_proxy;
  };

  Dialled dial(const Dial& wanted);
  /// Cancel it before the firewall is destroyed.
  io::Task<Found> look_up(Lookup wanted);
  const std::string& sandbox() const { return settings_.sandbox; }
  const Settings& settings() const { return settings_; }
  Keyring* keyring() const { return settings_.keyring.get(); }

  /// Whether some connections are likely to need it.
  bool expects_proxy() const;
  ProxySettings proxy_settings() const;
  /// It trusts nothing in that.
  void note(const ProxyReport& report);

 private:
  std::vector<const ProxySecret*> secrets() const;
  std::optional<NewConnection> for_proxy(const Destination& to, const NetworkRules& sites) const;
  void admit(const std::string& name, const std::vector<Address>& addresses, uint32_t version, Found& found);
  /// With `explains`, the sandbox's owner is told why too.
  void note_refusal(const std::string& target, std::string_view why, bool explains = false);

  HostNetwork& host_;
  Settings settings_;
  io::Semaphore lookups_{host_.loop(), kLookupsAtOnce};
  std::set<std::string> logged_;
  TimePoint logged_since_;
};

}  // namespace sandpool::network
