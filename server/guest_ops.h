// The parts of `exec` that `acquire` and `run` share with it.
#pragma once

#include "server/relay.h"

namespace sandpool::server {

void validate_env(const protocol::StringMap& env);
/// Validates an `exec` or a `run`, and opens the request's input.
void accept_exec(Request& request, protocol::Exec& exec);
Relay::Plan exec_plan(const pool::Lease& lease, protocol::Exec exec);

}  // namespace sandpool::server
