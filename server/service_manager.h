// What the daemon has to do with a service manager such as systemd. Without one, these do nothing.
#pragma once

#include "core/fd.h"

namespace sandpool::server {

/// The listening socket that was made for this process, if any. Call it once, before any child starts.
Fd take_activated_socket();
/// `state` is as for sd_notify(3).
void tell_manager(const char* state);

}  // namespace sandpool::server
