#include "server/service_manager.h"

#include <sys/socket.h>
#include <systemd/sd-daemon.h>

#include "core/error.h"

namespace sandpool::server {

Fd take_activated_socket() {
  const int count = sd_listen_fds(1);
  if (count == 0) return {};
  if (count != 1 || sd_is_socket_unix(SD_LISTEN_FDS_START, SOCK_STREAM, 1, nullptr, 0) <= 0) {
    throw Failure(Code::bad_request,
                  "the service manager must pass one listening Unix socket; give its unit one ListenStream= with a "
                  "path, and Accept=no");
  }
  return Fd(SD_LISTEN_FDS_START);
}

void tell_manager(const char* state) { sd_notify(0, state); }

}  // namespace sandpool::server
