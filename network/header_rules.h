// The headers that a sandbox's proxy sets in its requests, and the secrets in their values. No I/O.
#pragma once

#include "network/keyring.h"
#include "protocol/ops/sandboxes.h"

namespace sandpool::network {

/// The most exact hosts come first. Secrets are still as they were written. Throws `bad_request`.
std::vector<ProxyHeaders> parse_header_rules(const protocol::HeaderRules& rules);
inline void validate_header_rules(const protocol::HeaderRules& rules) { parse_header_rules(rules); }

/// Puts in each secret that exists and may go to the header's host, and has it taken out of that host's responses.
void add_headers(const std::vector<ProxyHeaders>& rules, const Keyring& keyring, ProxySettings& settings);

}  // namespace sandpool::network
