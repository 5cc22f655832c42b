// Requests to a VMM's HTTP interface on a Unix socket, one at a time. The VMM is not trusted to answer well.
#pragma once

#include <deque>
#include <optional>

#include "core/error.h"
#include "io/stream.h"

namespace sandpool::vmm::http {

struct Request {
  std::string_view method;
  std::string path;
  std::string body;  ///< JSON, or empty.
};
using Requests = std::vector<Request>;

/// A line for each.
std::string describe(const Requests& requests);

struct Response {
  int status = 0;
  std::string body;
};

/// Removes a whole response from the start of `bytes`, if there is one yet. Throws Failure if there never will be.
std::optional<Response> take_response(std::string& bytes);

class Client {
 public:
  /// Connects when the first request is made, and keeps trying until the socket is there. `done` may not destroy it.
  Client(io::Loop& loop, std::string socket) : loop_(loop), socket_(std::move(socket)), retry_(loop) {}

  /// Stops at the first that is refused. If the VMM ends instead, `done` is never called.
  void send(const Requests& requests, std::function<void(Status)> done);

 private:
  void connect();
  void send_next();
  void receive(std::string_view bytes);

  io::Loop& loop_;
  std::string socket_;
  io::Timer retry_;
  Millis retry_delay_{1};
  std::optional<io::Stream> stream_;
  std::deque<Request> unanswered_;
  std::function<void(Status)> done_;
  std::string received_;
};

}  // namespace sandpool::vmm::http
