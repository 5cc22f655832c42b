// The guest's resolv.conf, and a name server for when it has no network, which refuses every name and notes it.
#pragma once

#include "protocol/fields.h"

namespace sandpool::guest {

/// Not 127.0.0.1, where the guest's own programs may want to serve names.
inline constexpr const char* kRefusingNameServer = "127.0.0.77";

/// It is then the one in use. Throws Failure.
void start_refusing_name_server();
void use_name_server(std::string_view address);

/// How many questions it has refused.
uint64_t refused_count();
/// The latest few names that it has refused since that count, if any.
std::optional<protocol::Strings> refused_since(uint64_t count);

}  // namespace sandpool::guest
