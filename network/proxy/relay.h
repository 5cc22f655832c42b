// What stands between the two ends of a connection. It does no I/O: it is given bytes, and leaves bytes to be sent.
#pragma once

#include "core/byte_queue.h"

namespace sandpool::network::proxy {

struct Direction {
  ByteQueue bytes;
  bool ended = false;  ///< Nothing follows those bytes.

  void send(std::string_view data) {
    if (!ended) bytes.append(data);
  }
};

struct Outputs {
  Direction to_guest;
  Direction to_server;

  /// Gives the guest these last words.
  void close(std::string_view farewell = {}) {
    to_guest.send(farewell);
    to_guest.ended = to_server.ended = true;
  }
};

/// Any method may throw Failure, which resets the connection.
class Relay {
 public:
  explicit Relay(Outputs& out) : out_(out) {}
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  virtual ~Relay() = default;

  // By default, all passes as it is.
  virtual void from_guest(std::string_view data) { out_.to_server.send(data); }
  virtual void from_server(std::string_view data) { out_.to_guest.send(data); }
  virtual void on_guest_end() { out_.to_server.ended = true; }
  virtual void on_server_end() { out_.to_guest.ended = true; }
  /// How many of the guest's bytes wait for an answer from the server.
  virtual size_t held() const { return 0; }

 protected:
  Outputs& out_;
};

}  // namespace sandpool::network::proxy
