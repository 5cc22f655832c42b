// `sandpoold --on-demand`, which a client runs when it finds no daemon and was given no socket.
#pragma once

#include "config/config.h"

namespace sandpool::server {

/// Returns once a daemon answers at the default socket. If it had to start one, it says so on stderr. Throws Failure.
void start_on_demand(const Config& config);

}  // namespace sandpool::server
