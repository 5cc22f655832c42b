// Moves one connection's bytes between its two sockets and its session.
#pragma once

#include <poll.h>

#include "core/fd.h"
#include "network/proxy/session.h"

namespace sandpool::network::proxy {

class Connection {
 public:
  Connection(SandboxState& sandbox, NewConnection facts, Fd guest, Fd server);

  /// For the guest's socket, and then the server's.
  std::array<pollfd, 2> wanted() const;
  /// With the events that have come for those.
  void read(short guest_events, short server_events);
  /// Returns false once it is over.
  bool write();

 private:
  struct Peer {
    Fd socket;
    bool has_ended = false;  ///< It sends no more.
    bool is_shut = false;    ///< It gets no more.
  };

  bool wants_guest() const;
  void finish_connecting();
  void read_guest(bool has_hung_up);
  void read_server();
  static void write_to(Peer& peer, Direction& output);

  Peer guest_;
  Peer server_;
  Outputs out_;
  Session session_;
  bool is_connecting_ = true;
  /// The guest gets what there is for it, and then a reset.
  bool is_broken_ = false;
};

}  // namespace sandpool::network::proxy
