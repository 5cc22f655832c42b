// Unix stream sockets, at paths of any length. Everything here throws Failure.
#pragma once

#include <cstdint>

#include "core/fd.h"
#include "core/units.h"

namespace sandpool::io {

/// The socket file has `mode` from its first moment.
Fd listen_at(const std::string& path, mode_t mode);
/// Waits up to `patience` for room in the listener's backlog. The result is a blocking socket.
Fd connect_to(const std::string& path, Millis patience = Millis(0));
std::pair<Fd, Fd> socket_pair();
uint32_t peer_uid(int socket);
/// It does not wait.
void send_with_fds(int socket, std::string_view bytes, std::span<const int> fds);

}  // namespace sandpool::io
