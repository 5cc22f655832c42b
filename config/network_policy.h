// What a sandbox may reach: its own rules, within the operator's. No I/O. docs/network.md has the rules' form.
#pragma once

#include <map>
#include <vector>

#include "core/address.h"
#include "core/host_names.h"
#include "core/units.h"

namespace sandpool {

inline constexpr size_t kMostNetworkRules = 256;
inline constexpr uint64_t kLeastBandwidth = 64 * kKiB;

/// A name, a range, or with neither the public internet.
struct NetworkRule {
  std::string text;
  std::string name;  ///< In lower case. It may start with "*.".
  std::optional<AddressRange> range;
  uint16_t first_port = 1;
  uint16_t last_port = UINT16_MAX;
  // Either narrows a name to some HTTP requests.
  std::vector<std::string> methods;
  std::string path;  ///< With no slash at its end.
  /// No other rule of its list leads to its range.
  bool denies = false;

  bool is_narrowed() const { return !methods.empty() || !path.empty(); }
};

using NetworkRules = std::vector<NetworkRule>;

/// Throws `bad_request`.
NetworkRules parse_network_rules(const std::vector<std::string>& texts);

struct NetworkCeiling {
  NetworkRules ceiling{{"public"}};
  /// Ranges that can be reached although they are closed.
  NetworkRules open;
  /// Lists of rules, each with a name that stands for it.
  std::map<std::string, std::vector<std::string>> sets;
  /// In bytes a second, for each sandbox and each direction.
  uint64_t bandwidth = 256 * kMiB;

  /// With the rules of each set in place of its name. Throws as `require_within` does.
  std::vector<std::string> accept(const std::vector<std::string>& rules) const;
  /// Throws `permission_denied` for a rule that asks for more, or `bad_request`.
  void require_within(const std::vector<std::string>& rules) const;
};

struct Destination {
  Address address;
  std::optional<uint16_t> port;    ///< None stands for any one.
  std::vector<std::string> names;  ///< Those that the host has resolved to it for this sandbox.
  bool own = false;                ///< The host has this address itself.
};

// Each gives the reason, or nothing if it is allowed.
std::string_view refusal_to_resolve(const NetworkRules& rules, const NetworkCeiling& limits, const std::string& name);
std::string_view refusal_to_reach(const NetworkRules& rules, const NetworkCeiling& limits, const Destination& to);
/// For a destination that may be reached: the rules that lead there, each with the names that the ceiling leaves of it.
/// If the address itself is allowed, there is one, whose name is `kAnyName`.
NetworkRules sites_allowed(const NetworkRules& rules, const NetworkCeiling& limits, const Destination& to);

}  // namespace sandpool
