#include "network/proxy/checker.h"

#include <span>

#include "core/address.h"
#include "core/url_paths.h"

namespace sandpool::network::proxy {
namespace {

constexpr size_t kLongestReportedMethod = 32;
constexpr size_t kLongestReportedPath = 200;
/// Some servers let these stand in for a request's own method or path.
constexpr std::array kOverrides{"x-http-method-override", "x-http-method", "x-method-override", "x-original-url",
                                "x-rewrite-url"};
/// Some proxies let these choose the site.
constexpr std::array kOtherHosts{"x-forwarded-host", "x-host", "x-original-host", "forwarded"};

/// To CGI and its like, '_' is the same as '-'.
bool is_among(const Header& header, std::span<const char* const> names) {
  std::string name = in_lower_case(header.name);
  std::ranges::replace(name, '_', '-');
  return std::ranges::count(names, name) > 0;
}

/// The name or the address in "host:port", or nothing.
std::string site_in(std::string_view authority) {
  const size_t colon = authority.find_last_not_of("0123456789");
  if (colon != std::string_view::npos && authority[colon] == ':') authority = authority.substr(0, colon);
  if (!authority.starts_with('[') || !authority.ends_with(']')) return host_name(authority);
  const std::optional<Address> address = Address::parse(authority.substr(1, authority.size() - 2));
  return address ? address->text() : "";
}

bool covers(const AllowedSite& rule, std::string_view method, std::string_view path) {
  return (rule.methods.empty() || std::ranges::count(rule.methods, method) > 0) && path.starts_with(rule.path) &&
         (path.size() == rule.path.size() || path[rule.path.size()] == '/');
}

bool replace_placeholder(std::string& text, const Secret& secret) {
  size_t at = text.find(secret.placeholder);
  const bool is_there = at != std::string::npos;
  for (; at != std::string::npos && text.size() <= kLargestHead;
       at = text.find(secret.placeholder, at + secret.value.size()))
    text.replace(at, secret.placeholder.size(), secret.value);
  return is_there;
}

bool put_secret_in(Header& header, const Secret& secret) {
  constexpr std::string_view kBasic = "basic ";
  if (secret.placeholder.empty() || header.is("host") || header.name.starts_with(':')) return false;
  if (replace_placeholder(header.value, secret)) return true;
  if (in_lower_case(header.value.substr(0, kBasic.size())) != kBasic) return false;
  std::optional<std::string> credentials = from_base64(trim(std::string_view(header.value).substr(kBasic.size())));
  if (!credentials || !replace_placeholder(*credentials, secret)) return false;
  header.value = "Basic " + to_base64(*credentials);
  return true;
}

}  // namespace

void SandboxState::configure(ProxySettings settings) {
  authority = std::move(settings.authority);
  headers = std::move(settings.headers);
  const Secrets former = std::exchange(secrets, {});
  for (ProxySecret& given : settings.secrets) {
    std::vector<std::string> spellings = spellings_of(given.value);
    for (const auto& old : former) {
      if (old->name != given.name) continue;
      for (const std::string& spelling : old->spellings) {
        if (spellings.size() < kMostSpellings && std::ranges::count(spellings, spelling) == 0)
          spellings.push_back(spelling);
      }
    }
    secrets.push_back(std::make_shared<Secret>(Secret{std::move(given), std::move(spellings)}));
  }
}

bool Checker::allows_whole(std::string_view site) const {
  return std::ranges::any_of(
      connection_.sites, [&](const AllowedSite& rule) { return !rule.is_narrowed() && matches_name(rule.name, site); });
}

bool Checker::allows_part(std::string_view site) const {
  return std::ranges::any_of(connection_.sites, [&](const AllowedSite& rule) { return matches_name(rule.name, site); });
}

bool Checker::allows_others() const { return !std::ranges::all_of(connection_.sites, &AllowedSite::is_narrowed); }

bool Checker::may_open() const {
  const auto leads_there = [&](const SecretHost& host) { return connection_.leads_to(host); };
  return std::ranges::any_of(connection_.sites, &AllowedSite::is_narrowed) ||
         std::ranges::any_of(sandbox_.headers, leads_there, &ProxyHeaders::host) ||
         std::ranges::any_of(sandbox_.secrets,
                             [&](const auto& secret) { return std::ranges::any_of(secret->hosts, leads_there); });
}

Secrets Checker::secrets_for(std::string_view site, bool is_plain) const {
  const auto is_for_it = [&](const SecretHost& host) {
    return host.is_plain == is_plain && connection_.leads_to(host, site);
  };
  Secrets found;
  for (const auto& secret : sandbox_.secrets) {
    if (std::ranges::any_of(secret->hosts, is_for_it)) found.push_back(secret);
  }
  return found;
}

const ProxyHeaders* Checker::headers_for(std::string_view site, bool is_plain) const {
  const auto found = std::ranges::find_if(sandbox_.headers, [&](const ProxyHeaders& rule) {
    return rule.host.is_plain == is_plain && connection_.leads_to(rule.host, site);
  });
  return found != sandbox_.headers.end() && !found->headers.empty() ? &*found : nullptr;
}

std::string Checker::with_port(std::string_view site) const {
  if (site.empty()) site = connection_.names.empty() ? connection_.address : connection_.names.back();
  return site.find(':') != std::string_view::npos ? cat("[", site, "]:", connection_.port)
                                                  : cat(site, ":", connection_.port);
}

void Checker::report_refusal(std::string_view why, std::string_view site) { refuse(0, with_port(site), why); }

Refusal Checker::refuse(unsigned status, const std::string& target, std::string_view why) {
  if (sandbox_.reports.size() < SandboxState::kMostReports) sandbox_.reports.push_back({target, std::string(why)});
  return {status, cat("the sandbox may not reach ", target, ": ", why)};
}

// A hello that is opened hides nothing, as the server gets another one.
Checker::Tls Checker::check_hello(const std::string& name, bool hides_name) {
  const std::string site = name.empty() ? connection_.address_in_guest : name;
  const bool is_read = allows_part(site) && (!allows_whole(site) || !secrets_for(site, false).empty() ||
                                             headers_for(site, false) != nullptr);
  if (is_read && !sandbox_.authority.empty()) {
    opened_site_ = site;
    return Tls::open;
  }
  if (allows_anything() || (allows_whole(site) && !hides_name)) return Tls::pass;
  report_refusal(name.empty()         ? "its TLS hello names no server, which needs a rule for the address"
                 : !allows_part(site) ? kNotAllowed
                 : is_read            ? "methods and paths cannot be checked in a build; allow the whole name"
                                      : "its TLS hello may hide another name; turn Encrypted Client Hello off",
                 site);
  return Tls::refuse;
}

std::optional<Refusal> Checker::check(const Request& request) {
  const std::string site = site_in(request.authority);
  if (opened_site_ && site != *opened_site_)
    return refuse(421, with_port(site), "the request is for another host than its TLS connection");
  if (!allows_anything()) {
    if (site.empty())
      return refuse(403, with_port(connection_.address_in_guest), "the request does not name one host; send Host");
    if (!allows_part(site)) return refuse(403, with_port(site), kNotAllowed);
    if (request.method == "CONNECT") return refuse(403, with_port(site), "CONNECT needs a rule for the address");
  }
  const Secrets secrets = secrets_for(site, !opened_site_);
  const ProxyHeaders* to_set = headers_for(site, !opened_site_);
  if (!allows_anything() || !secrets.empty() || to_set != nullptr)
    std::erase_if(request.headers, [](const Header& header) { return is_among(header, kOtherHosts); });
  if (!allows_whole(site)) {
    if (auto refusal = check_narrowed(request, site)) return refusal;
  }
  if (auto refusal = put_secrets_in(request.headers, secrets, site)) return refusal;
  return to_set != nullptr ? set_headers(request.headers, *to_set, site) : std::nullopt;
}

std::optional<Refusal> Checker::check_narrowed(const Request& request, const std::string& site) {
  const std::string_view path = request.path.substr(0, request.path.find('?'));
  const auto target = [&] {
    return cat(request.method.substr(0, kLongestReportedMethod), " ", with_port(site),
               path.substr(0, kLongestReportedPath));
  };
  if (path.find('#') != std::string_view::npos || !is_plain_path(path))
    return refuse(403, target(), "its path has dots, escapes or doubled slashes that could lead elsewhere");
  const auto covers_it = [&](const AllowedSite& rule) {
    return matches_name(rule.name, site) && covers(rule, request.method, path);
  };
  if (std::ranges::none_of(connection_.sites, covers_it)) return refuse(403, target(), kNotAllowed);
  for (const Header& header : request.headers) {
    if (is_among(header, kOverrides)) return refuse(403, target(), cat("it has the header ", header.name));
  }
  return {};
}

std::optional<Refusal> Checker::report_use(const std::string& secret, const std::string& site) {
  if (sandbox_.reports.size() >= SandboxState::kMostReports)
    return Refusal{503, "the use of a secret cannot be logged now; try again"};
  sandbox_.reports.push_back({with_port(site), {}, secret});
  return {};
}

std::optional<Refusal> Checker::set_headers(Headers& headers, const ProxyHeaders& rule, const std::string& site) {
  for (const ProxyHeader& header : rule.headers) {
    if (header.only_if && headers.value_of(header.name) != header.only_if) continue;
    for (const std::string& secret : header.secrets) {
      if (auto refusal = report_use(secret, site)) return refusal;
    }
    headers.set(header.name, header.value);
    headers.back().has_secret = true;
  }
  return {};
}

std::optional<Refusal> Checker::put_secrets_in(Headers& headers, const Secrets& secrets, const std::string& site) {
  for (const auto& secret : secrets) {
    std::erase_if(in_use_, [&](const auto& known) { return known->name == secret->name; });
    in_use_.push_back(secret);
    bool is_used = false;
    size_t size = 0;
    for (Header& header : headers) {
      if (put_secret_in(header, *secret)) is_used = header.has_secret = true;
      if ((size += header.value.size()) > kLargestHead) return Refusal{431, "the request's headers are too large"};
    }
    if (auto refusal = is_used ? report_use(secret->name, site) : std::nullopt) return refusal;
  }
  if (in_use_.empty()) return {};
  // The response must be readable.
  headers.set("accept-encoding", "identity");
  for (const char* name : {"sec-websocket-extensions", "grpc-accept-encoding"}) headers.remove(name);
  return {};
}

}  // namespace sandpool::network::proxy
