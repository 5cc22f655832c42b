// The calls that give a guest its workspace.
#pragma once

#include "channel/agent.h"
#include "io/task.h"

namespace sandpool::workspaces {

inline constexpr Millis kLongestDelivery = std::chrono::minutes(10);

/// With `readers`, the call's input is the file `input`.
io::Future<> call_guest(io::Loop& loop, std::shared_ptr<channel::Agent> agent, std::string op,
                        protocol::guest::Workspace how, io::Workers* readers = nullptr, std::string input = "");

}  // namespace sandpool::workspaces
