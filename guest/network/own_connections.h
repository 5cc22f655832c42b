// TCP connections from a guest to its own address on the interface. gVisor refuses to save these too, but they send no
// frames, so they cannot be reset from outside.
#pragma once

namespace sandpool::guest {

/// Makes each of them time out within seconds once the interface is gone. Every process must be held. Throws Failure.
void time_own_connections_out();

}  // namespace sandpool::guest
