// What the stack's loop must do for the sockets that libslirp takes for its own.
#pragma once

#include <poll.h>

#include <vector>

namespace sandpool::network {

/// As `poll`, but a UDP socket is ready when any of its peers has sent something, and is then read from that peer.
/// A socket that leads to the proxy is ready once that has connected.
int poll_all_peers(std::vector<pollfd>& watched, int patience);
/// libslirp is about to close `fd`.
void close_other_peers(int fd);

}  // namespace sandpool::network
