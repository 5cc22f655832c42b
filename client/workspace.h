// Sends a folder to the daemon as a workspace, unless it has that already.
#pragma once

#include "client/client.h"

namespace sandpool {

/// Returns the name for `acquire`. Links are sent as links and never followed, whatever happens to the folder
/// meanwhile. `on_sending` is called first if it has to be sent.
std::string send_workspace(
    Client& client, const std::string& folder, const std::function<void()>& on_sending = [] {});

}  // namespace sandpool
