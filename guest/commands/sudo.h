// sudo on a kernel that ignores the setuid bit, as gVisor does. A script takes sudo's place on the PATH, and asks the
// agent to start the real one as root.
#pragma once

namespace sandpool::guest {

class ProcessTable;

/// Only in sandpool's own Debian, and only for its account `user`, for as long as that has its rule for sudo.
void serve_sudo(ProcessTable& process_table);

}  // namespace sandpool::guest
