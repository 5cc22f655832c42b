// Checks of the arguments that several ops share. Each throws a Failure that names the field and the remedy.
#pragma once

#include "config/config.h"
#include "protocol/ops.h"

namespace sandpool::server {

inline constexpr size_t kLongestTenant = 256;
inline constexpr size_t kLongestLabel = 256;

void require_within(std::string_view field, uint64_t value, uint64_t least, uint64_t most);
void validate_tenant(const std::string& tenant);
void validate_labels(const protocol::StringMap& labels);
protocol::StringMap changed_labels(protocol::StringMap labels, protocol::SetLabels change);
void validate_ttl(Millis ttl);
void validate_env(const protocol::StringMap& env);
/// It also puts the rules of each set in place of its name.
void accept_terms(protocol::LeaseTerms& terms, const NetworkCeiling& ceiling);
void validate_timeout(std::optional<Millis> timeout);
/// It also turns a `command` into an `argv`.
void accept_command(protocol::Command& command);
void validate_delivery(const protocol::Delivery& delivery);

}  // namespace sandpool::server
