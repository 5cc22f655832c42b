// Decides what may pass on one connection, and puts secrets into its requests.
#pragma once

#include <deque>

#include "network/proxy/message.h"
#include "network/proxy/redactor.h"

namespace sandpool::network::proxy {

/// What all of a sandbox's connections share.
struct SandboxState {
  /// While the daemon is away. No secret is used beyond that, as its use could not be logged.
  static constexpr size_t kMostReports = 4096;
  /// Of each secret's values, the present one and a few former ones are looked for in responses.
  static constexpr size_t kMostSpellings = 32;

  void configure(ProxySettings settings);

  std::string authority;
  Secrets secrets;
  std::vector<ProxyHeaders> headers;
  std::deque<ProxyReport> reports;
};

/// A request, of which `headers` are the only part that the checker changes.
struct Request {
  std::string_view method;
  std::string_view authority;
  std::string_view path;  ///< With its query.
  Headers& headers;
};

class Checker {
 public:
  enum class Tls { refuse, pass, open };

  Checker(SandboxState& sandbox, NewConnection connection) : sandbox_(sandbox), connection_(std::move(connection)) {}

  const NewConnection& connection() const { return connection_; }
  const SandboxState& sandbox() const { return sandbox_; }
  /// A rule allows the address itself.
  bool allows_anything() const { return allows_whole(""); }
  /// Protocols that have no name in them.
  bool allows_others() const;
  /// Whether any TLS might be opened.
  bool may_open() const;

  /// `name` is that in the hello, or empty. It reports a refusal. After `open`, requests must be for that name.
  Tls check_hello(const std::string& name, bool hides_name);
  /// Reports a refusal. Otherwise `secrets()` are those to take out of the response.
  std::optional<Refusal> check(const Request& request);
  const Secrets& secrets() const { return in_use_; }
  /// That which TLS was opened for.
  const std::optional<std::string>& opened_site() const { return opened_site_; }

  /// With no `site`, it names the connection's.
  void report_refusal(std::string_view why, std::string_view site = {});

 private:
  bool allows_whole(std::string_view site) const;
  bool allows_part(std::string_view site) const;
  Secrets secrets_for(std::string_view site, bool is_plain) const;
  /// Null if there are none.
  const ProxyHeaders* headers_for(std::string_view site, bool is_plain) const;
  std::string with_port(std::string_view site) const;
  Refusal refuse(unsigned status, const std::string& target, std::string_view why);
  std::optional<Refusal> check_narrowed(const Request& request, const std::string& site);
  std::optional<Refusal> put_secrets_in(Headers& headers, const Secrets& secrets, const std::string& site);
  std::optional<Refusal> set_headers(Headers& headers, const ProxyHeaders& rule, const std::string& site);
  std::optional<Refusal> report_use(const std::string& secret, const std::string& site);

  SandboxState& sandbox_;
  NewConnection connection_;
  std::optional<std::string> opened_site_;
  /// All that have applied to this connection, even if they have since been removed.
  Secrets in_use_;
};

}  // namespace sandpool::network::proxy
