#include "config/network_policy.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "core/text.h"
#include "core/url_paths.h"

namespace sandpool {
namespace {

constexpr size_t kLongestRule = 512;
constexpr std::string_view kMethods =
    "GET HEAD POST PUT PATCH DELETE OPTIONS TRACE QUERY PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK REPORT";
constexpr std::string_view kDeny = "deny ";
constexpr std::string_view kNotInRules = "its rules do not allow it";
constexpr std::string_view kAboveCeiling = "network.ceiling does not allow it";

[[noreturn]] void refuse_rule(std::string_view text, std::string_view problem) {
  throw Failure(Code::bad_request, cat("the network rule ", quote(text), " ", problem));
}

void read_ports(std::string_view ports, NetworkRule& rule) {
  const auto read = [&](std::string_view digits) {
    uint16_t port = 0;
    const auto end = std::from_chars(digits.begin(), digits.end(), port);
    return end.ec == std::errc() && end.ptr == digits.end() ? port : uint16_t{0};
  };
  rule.first_port = read(ports.substr(0, ports.find('-')));
  rule.last_port = read(ports.substr(ports.find('-') + 1));
  if (rule.first_port == 0 || rule.last_port < rule.first_port)
    refuse_rule(rule.text, "has a bad port; write one from 1 to 65535, or a range such as 8000-8100");
}

NetworkRule parse_target(const std::string& text, std::string_view target) {
  NetworkRule rule{text};
  const size_t colon = target.rfind(':');
  if (colon != std::string::npos && colon > 0 && (target[colon - 1] == ']' || target.find(':') == colon)) {
    read_ports(target.substr(colon + 1), rule);
    target = target.substr(0, colon);
  }
  if (host_name(target) == "public") return rule;
  const bool bracketed = target.starts_with('[') && target.ends_with(']');
  if ((rule.range = AddressRange::parse(bracketed ? target.substr(1, target.size() - 2) : target))) {
    for (unsigned bit = rule.range->bits; bit < 128; ++bit) {
      if ((rule.range->base.bytes.at(bit / 8) & 0x80 >> bit % 8) != 0)
        refuse_rule(text, "does not start where its range does; for one address, leave the length out");
    }
    return rule;
  }
  const std::string_view wildcard = target.starts_with("*.") ? "*." : "";
  const std::string name = host_name(target.substr(wildcard.size()));
  if (name.empty() || name.substr(name.rfind('.') + 1).find_first_not_of("0123456789") == std::string::npos) {
    refuse_rule(text,
                "is not understood; write public, example.com, *.example.com (in ASCII), ADDRESS/BITS or "
                "[IPV6/BITS], and after each at most one :PORT or :FIRST-LAST. Only a name can have a path");
  }
  if (wildcard.empty() && std::ranges::count(split("none all any internet", ' '), name) > 0)
    refuse_rule(text,
                "would be a host's name; write public for the internet, or for no network --network none alone, or an "
                "empty list");
  rule.name = cat(wildcard, name);
  return rule;
}

std::vector<std::string> parse_methods(const std::string& text, std::string list) {
  std::ranges::replace(list, '|', ' ');
  std::vector<std::string> methods;
  for (const std::string_view word : split(list, ' ')) {
    if (word.empty()) continue;
    methods.push_back(in_upper_case(word));
    if (std::ranges::count(split(kMethods, ' '), methods.back()) == 0)
      refuse_rule(text, cat("starts with ", quote(word), ", which is no HTTP method; give each rule by itself, as in ",
                            "'GET|POST example.com/path'"));
  }
  return methods;
}

std::string parse_path(const std::string& text, std::string_view path) {
  if (path.ends_with("/*")) path.remove_suffix(1);
  if (path.find_first_of("*?#") != std::string::npos || !is_plain_path(path))
    refuse_rule(text, "has a bad path; write it as in a URL, with no '*', '?', '//' or '..'. It covers all below it");
  return std::string(path.substr(0, path.size() - (path.ends_with('/') ? 1 : 0)));
}

NetworkRule parse_denial(const std::string& text, std::string_view target) {
  NetworkRule rule = parse_target(text, target);
  if (!rule.range) refuse_rule(text, "can only deny addresses, as in 'deny 11.0.0.0/8'; for names, allow the others");
  rule.denies = true;
  return rule;
}

NetworkRule parse_rule(const std::string& text) {
  if (text.size() > kLongestRule) refuse_rule(text, cat("has more than ", kLongestRule, " bytes; shorten it"));
  if (text.find("://") != std::string::npos)
    refuse_rule(text, "is a URL; leave its scheme out, as in example.com:443 or example.com:443/path");
  const std::string_view whole = trim(text);
  if (in_lower_case(whole).starts_with(kDeny)) return parse_denial(text, trim(whole.substr(kDeny.size())));
  const std::string_view last_word = whole.substr(whole.rfind(' ') + 1);
  const std::string_view host = last_word.substr(0, last_word.find('/'));
  const bool is_range = host.starts_with('[') || Address::parse(host);
  if (std::ranges::count(split(kMethods, ' '), in_upper_case(last_word)) > 0)
    refuse_rule(text, "is only a method; put the rule in quotes, and '|' between methods: 'GET|POST example.com/path'");
  NetworkRule rule = parse_target(text, is_range ? last_word : host);
  rule.methods = parse_methods(text, std::string(whole.substr(0, whole.size() - last_word.size())));
  const bool has_path = !is_range && host != last_word;
  const std::string_view end = last_word.substr(0, last_word.find_last_not_of("0123456789") + 1);
  if (has_path && end.ends_with(':') && end != last_word && host.find(':') == std::string_view::npos)
    refuse_rule(text, "has its port after its path; write it as example.com:443/path");
  if (has_path) rule.path = parse_path(text, last_word.substr(host.size()));
  if ((has_path || !rule.methods.empty()) && rule.name.empty())
    refuse_rule(text, "has a method or a path, which only a rule for a name can have; name the host");
  return rule;
}

bool is_public(const NetworkRule& rule) { return rule.name.empty() && !rule.range; }

bool covers_name(const NetworkRule& rule, std::string_view name) { return matches_name(rule.name, name); }

bool is_closed_to_public(const Destination& to) { return to.own || is_closed({to.address}); }

NetworkRules leading_to(const NetworkRules& rules, const Destination& to) {
  NetworkRules leading;
  std::ranges::copy_if(rules, std::back_inserter(leading), [&](const NetworkRule& rule) {
    if (to.port && (*to.port < rule.first_port || *to.port > rule.last_port)) return false;
    if (rule.range) return rule.range->contains(to.address);
    if (is_public(rule)) return !is_closed_to_public(to);
    return std::ranges::any_of(to.names, [&](const std::string& name) { return covers_name(rule, name); });
  });
  // While the port is not known, a denial of only some ports leaves the others.
  std::erase_if(leading, [&](const NetworkRule& rule) {
    return rule.denies && !to.port && (rule.first_port > 1 || rule.last_port < UINT16_MAX);
  });
  return std::ranges::any_of(leading, &NetworkRule::denies) ? NetworkRules() : leading;
}

bool leads_to(const NetworkRules& rules, const Destination& to) { return !leading_to(rules, to).empty(); }

bool fits_under(const NetworkRule& rule, const NetworkRules& limits) {
  return std::ranges::any_of(limits, [&](const NetworkRule& limit) {
    if (limit.denies || rule.last_port < limit.first_port || rule.first_port > limit.last_port) return false;
    if (limit.range) return rule.range && limit.range->contains(*rule.range);
    return is_public(limit) || (!rule.name.empty() && covers_name(limit, rule.name));
  });
}

}  // namespace

NetworkRules parse_network_rules(const std::vector<std::string>& texts) {
  if (texts.size() > kMostNetworkRules)
    throw Failure(Code::bad_request, cat("there are more than ", kMostNetworkRules, " network rules; use wildcards"));
  NetworkRules rules;
  rules.reserve(texts.size());
  for (const std::string& text : texts) rules.push_back(parse_rule(text));
  return rules;
}

std::vector<std::string> NetworkCeiling::accept(const std::vector<std::string>& rules) const {
  std::vector<std::string> all;
  std::vector<std::string_view> names;
  for (const auto& set : sets) names.emplace_back(set.first);
  for (const std::string& rule : rules) {
    const std::string word(trim(rule));
    if (const auto set = sets.find(word); set != sets.end()) {
      all.insert(all.end(), set->second.begin(), set->second.end());
      continue;
    }
    if (!names.empty() && word != "public" && word.find_first_of(".:/ ") == std::string::npos) {
      if (const std::string remedy = suggest(word, names); remedy.ends_with('?'))
        refuse_rule(rule, cat("names no set; ", remedy, " For a host of that name, end it with a dot"));
    }
    all.push_back(rule);
  }
  require_within(all);
  return all;
}

void NetworkCeiling::require_within(const std::vector<std::string>& rules) const {
  for (const NetworkRule& rule : parse_network_rules(rules)) {
    const bool closed = rule.range && is_closed(*rule.range);
    if (rule.denies || fits_under(rule, open) || (!closed && fits_under(rule, ceiling))) continue;
    std::vector<std::string_view> allowed;
    for (const NetworkRule& limit : closed ? open : ceiling) allowed.emplace_back(limit.text);
    throw Failure(Code::permission_denied,
                  cat("the network rule ", quote(rule.text),
                      closed ? " is not on the public internet, and network.open" : " asks too much: network.ceiling",
                      " has ", allowed.empty() ? "nothing" : "only " + join(allowed, ", "),
                      "; leave the rule out, or have the operator add it there"));
  }
}

std::string_view refusal_to_resolve(const NetworkRules& rules, const NetworkCeiling& limits, const std::string& name) {
  const auto allows = [&](const NetworkRule& rule) { return is_public(rule) || covers_name(rule, name); };
  if (name.empty() || std::ranges::none_of(rules, allows)) return kNotInRules;
  return std::ranges::any_of(limits.ceiling, allows) ? "" : kAboveCeiling;
}

std::string_view refusal_to_reach(const NetworkRules& rules, const NetworkCeiling& limits, const Destination& to) {
  const bool opened = leads_to(limits.open, to);
  if (is_closed_to_public(to) && !opened) return "it is not on the public internet, and network.open does not list it";
  if (!leads_to(rules, to)) return kNotInRules;
  return opened || leads_to(limits.ceiling, to) ? "" : kAboveCeiling;
}

NetworkRules sites_allowed(const NetworkRules& rules, const NetworkCeiling& limits, const Destination& to) {
  const NetworkRules bounds = leads_to(limits.open, to) ? NetworkRules(1) : leading_to(limits.ceiling, to);
  NetworkRules sites;
  for (NetworkRule& rule : leading_to(rules, to)) {
    const auto covers_rule = [&](const NetworkRule& bound) {
      return bound.name.empty() || covers_name(bound, rule.name);
    };
    if (std::ranges::any_of(bounds, covers_rule)) {
      if (rule.name.empty()) return {NetworkRule{.name = std::string(kAnyName)}};
      sites.push_back(std::move(rule));
      continue;
    }
    for (const NetworkRule& bound : bounds) {
      if (rule.name.empty() || covers_name(rule, bound.name)) sites.emplace_back(rule).name = bound.name;
    }
  }
  return sites;
}

}  // namespace sandpool
