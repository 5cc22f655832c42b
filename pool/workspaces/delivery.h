// The calls that give a guest its workspace.
#pragma once

#include "io/future.h"
#include "pool/agent.h"

namespace sandpool::pool {

/// A guest that takes no input and gives no answer for this long fails the call.
inline constexpr Millis kLongestDeliveryStall = std::chrono::minutes(2);

/// With `readers`, the call's input is the file `input`.
io::Future<> call_guest(io::Loop& loop, std::shared_ptr<Agent> agent, std::string op, protocol::guest::Workspace how,
                        io::Workers* readers = nullptr, std::string input = "");

}  // namespace sandpool::pool
