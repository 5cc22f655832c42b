// What the daemon and sandpool-proxy tell each other, as one datagram of MessagePack each. A proxy can outlive its
// daemon, so a change here needs a new `kHelpersVersion`.
#pragma once

#include <algorithm>

#include "core/host_names.h"
#include "protocol/fields.h"

namespace sandpool::network {

// The proxy's descriptors.
inline constexpr int kControlFd = 0;
/// When that has closed, the next daemon sends a new one on this.
inline constexpr int kProxyHandoverFd = 3;
/// The certificates of the authorities that the host trusts.
inline constexpr int kTrustFd = 4;

inline constexpr size_t kLargestProxyMessage = 192 * kKiB;

struct SecretHost {
  std::string name;  ///< A name, a pattern of names, or an address.
  uint64_t port = 0;
  bool is_plain = false;  ///< It is for HTTP without TLS.
  bool operator==(const SecretHost&) const = default;
  void fields(auto& v) {
    v.required("name", name);
    v.required("port", port);
    v.required("is_plain", is_plain);
  }
};

struct ProxySecret {
  std::string name;
  std::string placeholder;  ///< Empty if the value is only to be taken out of responses.
  std::string value;
  std::vector<SecretHost> hosts;
  void fields(auto& v) {
    v.required("name", name);
    v.required("placeholder", placeholder);
    v.required("value", value);
    v.required("hosts", hosts);
  }
};

struct ProxyHeader {
  std::string name;  ///< In lower case.
  std::string value;
  std::optional<std::string> only_if;
  protocol::Strings secrets;  ///< The names of those in its value.
  void fields(auto& v) {
    v.required("name", name);
    v.required("value", value);
    v.optional("only_if", only_if);
    v.required("secrets", secrets);
  }
};

struct ProxyHeaders {
  SecretHost host;
  std::vector<ProxyHeader> headers;
  void fields(auto& v) {
    v.required("host", host);
    v.required("headers", headers);
  }
};

/// It replaces any earlier one. It may be large, so it is in a file, which comes with a datagram of one byte.
struct ProxySettings {
  std::string authority;  ///< A key and its certificate, in PEM. Without them, no TLS is opened.
  std::vector<ProxySecret> secrets;
  /// A request gets those of the first host that it is for.
  std::vector<ProxyHeaders> headers;
  void fields(auto& v) {
    v.required("authority", authority);
    v.required("secrets", secrets);
    v.required("headers", headers);
  }
};

/// One rule, as far as it bears on a connection.
struct AllowedSite {
  std::string name;  ///< A name or a pattern.
  protocol::Strings methods;
  std::string path;

  bool is_narrowed() const { return !methods.empty() || !path.empty(); }
  void fields(auto& v) {
    v.required("name", name);
    v.required("methods", methods);
    v.required("path", path);
  }
};

/// With it come two sockets: one to the network helper, and one that is connecting to the server. The proxy sends the
/// helper one byte when the server has answered. After that, closing the helper's socket before its end is a reset.
struct NewConnection {
  std::string address;
  std::string address_in_guest;  ///< It differs for the host's loopback.
  uint64_t port = 0;
  protocol::Strings names;  ///< Those that the guest has resolved to the address, the latest last.
  std::vector<AllowedSite> sites;

  /// `site` is the name that the guest asks for.
  bool leads_to(const SecretHost& host, std::string_view site) const;
  /// For any site.
  bool leads_to(const SecretHost& host) const;
  void fields(auto& v) {
    v.required("address", address);
    v.required("address_in_guest", address_in_guest);
    v.required("port", port);
    v.required("names", names);
    v.required("sites", sites);
  }
};

inline bool NewConnection::leads_to(const SecretHost& host) const {
  const auto is_its_name = [&](const std::string& name) { return matches_name(host.name, name); };
  return host.port == port && (host.name == address || std::ranges::any_of(names, is_its_name));
}

inline bool NewConnection::leads_to(const SecretHost& host, std::string_view site) const {
  return leads_to(host) && (host.name == address ? site == address_in_guest : matches_name(host.name, site));
}

/// The usual reason for a refusal.
inline constexpr std::string_view kNotAllowed = "its rules do not allow it";

/// From the proxy: it has refused `target`, or has sent it a secret.
struct ProxyReport {
  std::string target;
  std::optional<std::string> why;
  std::optional<std::string> secret;
  void fields(auto& v) {
    v.required("target", target);
    v.optional("why", why);
    v.optional("secret", secret);
  }
};

}  // namespace sandpool::network
