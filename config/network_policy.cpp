#include "config/network_policy.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "core/text.h"

namespace sandpool {
namespace {

constexpr size_t kLongestHostName = 253;
constexpr size_t kLongestRule = 300;
constexpr size_t kLongestLabel = 63;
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

NetworkRule parse_rule(const std::string& text) {
  if (text.size() > kLongestRule) refuse_rule(text, cat("has more than ", kLongestRule, " bytes; shorten it"));
  NetworkRule rule{text};
  if (text.find("://") != std::string::npos) refuse_rule(text, "is a URL; give only its host, as in example.com:443");
  std::string_view target = trim(text);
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
                "[IPV6/BITS], and after each at most one :PORT or :FIRST-LAST");
  }
  if (wildcard.empty() && std::ranges::count(split("none all any internet", ' '), name) > 0)
    refuse_rule(text,
                "would be a host's name; write public for the internet, or for no network --network none alone, or an "
                "empty list");
  rule.name = cat(wildcard, name);
  return rule;
}

bool is_public(const NetworkRule& rule) { return rule.name.empty() && !rule.range; }

/// `name` may have a wildcard itself.
bool covers_name(const NetworkRule& rule, std::string_view name) {
  return rule.name.starts_with('*') ? name.ends_with(std::string_view(rule.name).substr(1)) : rule.name == name;
}

bool leads_to(const NetworkRules& rules, const Destination& to, bool closed) {
  return std::ranges::any_of(rules, [&](const NetworkRule& rule) {
    if (to.port && (*to.port < rule.first_port || *to.port > rule.last_port)) return false;
    if (rule.range) return rule.range->contains(to.address);
    if (is_public(rule)) return !closed;
    return std::ranges::any_of(to.names, [&](const std::string& name) { return covers_name(rule, name); });
  });
}

bool fits_under(const NetworkRule& rule, const NetworkRules& limits) {
  return std::ranges::any_of(limits, [&](const NetworkRule& limit) {
    if (rule.last_port < limit.first_port || rule.first_port > limit.last_port) return false;
    if (limit.range) return rule.range && limit.range->contains(*rule.range);
    return is_public(limit) || (!rule.name.empty() && covers_name(limit, rule.name));
  });
}

}  // namespace

std::string host_name(std::string_view text) {
  std::string name(text.ends_with('.') ? text.substr(0, text.size() - 1) : text);
  for (char& letter : name) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  const auto is_label = [](std::string_view label) {
    return !label.empty() && label.size() <= kLongestLabel &&
           label.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_") == std::string_view::npos;
  };
  return name.size() <= kLongestHostName && std::ranges::all_of(split(name, '.'), is_label) ? name : "";
}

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
    if (!names.empty() && word != "public" && word.find_first_of(".:") == std::string::npos) {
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
    if (fits_under(rule, open) || (!closed && fits_under(rule, ceiling))) continue;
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
  const bool closed = to.own || is_closed({to.address});
  const bool opened = leads_to(limits.open, to, closed);
  if (closed && !opened) return "it is not on the public internet, and network.open does not list it";
  if (!leads_to(rules, to, closed)) return kNotInRules;
  return opened || leads_to(limits.ceiling, to, closed) ? "" : kAboveCeiling;
}

}  // namespace sandpool
