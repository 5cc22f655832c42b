// What the handlers of `run_code` and of a session's `exec` send to the agent.
#pragma once

#include "protocol/guest.h"
#include "sandboxes/sandbox.h"

namespace sandpool::server {

/// Checks the request, and adds the sandbox's defaults. Throws Failure.
protocol::guest::ForInterpreter for_interpreter(const sandboxes::Sandbox& sandbox, protocol::RunCode own,
                                                protocol::WhichInterpreter which);

}  // namespace sandpool::server
