#include "network/header_rules.h"

#include "core/text.h"

namespace sandpool::network {
namespace {

constexpr size_t kMostHeaderHosts = 64;
constexpr size_t kLargestHeaderRules = 16 * kKiB;
constexpr size_t kMostSecretsInHeaders = 32;
constexpr std::string_view kSecretStart = "${secret:";
/// The proxy relies on these to find a request's site and its end, and to read the response.
constexpr std::string_view kProxysHeaders =
    "host content-length transfer-encoding connection upgrade te trailer expect keep-alive proxy-connection "
    "accept-encoding grpc-accept-encoding sec-websocket-extensions";

// A value may be a key, so no error quotes one.
ProxyHeader parse_header(const std::string& name, const std::string& value, const protocol::StringMap& only_if) {
  const auto refuse = [&](std::string_view problem) {
    throw Failure(Code::bad_request, cat("the header ", quote(name), " ", problem));
  };
  ProxyHeader header{in_lower_case(name), std::string(trim(value))};
  if (name.empty() || header.name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_.") != std::string::npos)
    refuse("has a bad name; use letters, digits, '-', '_' and '.'");
  if (std::ranges::count(split(kProxysHeaders, ' '), header.name) > 0) refuse("cannot be set; leave it out");
  if (std::ranges::any_of(value, [](unsigned char byte) { return byte < ' ' || byte > '~'; }))
    refuse("has a bad value; give one line of ASCII");
  if (const auto sent = only_if.find(name); sent != only_if.end()) header.only_if = sent->second;
  return header;
}

size_t count_secrets_in(std::string_view value) {
  size_t count = 0;
  for (size_t at = value.find(kSecretStart); at != std::string_view::npos; at = value.find(kSecretStart, at + 1))
    ++count;
  return count;
}

bool may_go_to(const ProxySecret& secret, const SecretHost& host) {
  return secret.hosts.empty() || std::ranges::any_of(secret.hosts, [&](const SecretHost& own) {
           return own.port == host.port && own.is_plain == host.is_plain && matches_name(own.name, host.name);
         });
}

void fill_in(ProxyHeader& header, const SecretHost& host, const Keyring& keyring, ProxySettings& settings) {
  std::string& text = header.value;
  for (size_t at = text.find(kSecretStart); at != std::string::npos; at = text.find(kSecretStart, at)) {
    const size_t name_at = at + kSecretStart.size();
    const size_t end = text.find('}', name_at);
    const ProxySecret* secret = end != std::string::npos ? keyring.find(text.substr(name_at, end - name_at)) : nullptr;
    if (secret == nullptr || !may_go_to(*secret, host)) {
      at = name_at;
      continue;
    }
    text.replace(at, end + 1 - at, secret->value);
    at += secret->value.size();
    header.secrets.push_back(secret->name);
    settings.secrets.push_back({secret->name, "", secret->value, {host}});
  }
}

}  // namespace

std::vector<ProxyHeaders> parse_header_rules(const protocol::HeaderRules& rules) {
  const auto refuse = [](const auto&... problem) {
    throw Failure(Code::bad_request, cat("field 'headers' ", problem...));
  };
  if (rules.size() > kMostHeaderHosts) refuse("has more than ", kMostHeaderHosts, " hosts; use wildcards");
  std::vector<ProxyHeaders> parsed;
  size_t size = 0;
  size_t secrets = 0;
  for (const protocol::HostHeaders& rule : rules) {
    ProxyHeaders one{parse_secret_host(rule.host)};
    if (std::ranges::count(parsed, one.host, &ProxyHeaders::host) > 0)
      refuse("has the host ", quote(rule.host), " twice; put its headers together");
    for (const auto& [name, value] : rule.only_if) {
      if (!rule.set.contains(name)) refuse("has ", quote(name), " in 'only_if' but not in 'set'; spell both alike");
      size += value.size();
    }
    for (const auto& [name, value] : rule.set) {
      one.headers.push_back(parse_header(name, value, rule.only_if));
      size += name.size() + value.size();
      secrets += count_secrets_in(value);
    }
    parsed.push_back(std::move(one));
  }
  if (size > kLargestHeaderRules) refuse("takes more than ", format_size(kLargestHeaderRules), "; use secrets");
  if (secrets > kMostSecretsInHeaders) refuse("names secrets more than ", kMostSecretsInHeaders, " times; use fewer");
  std::ranges::stable_sort(parsed, std::greater(), [](const ProxyHeaders& rule) {
    return std::pair(!rule.host.name.starts_with('*'), rule.host.name.size());
  });
  return parsed;
}

void add_headers(const std::vector<ProxyHeaders>& rules, const Keyring& keyring, ProxySettings& settings) {
  settings.headers = rules;
  for (ProxyHeaders& rule : settings.headers) {
    for (ProxyHeader& header : rule.headers) fill_in(header, rule.host, keyring, settings);
  }
}

}  // namespace sandpool::network
