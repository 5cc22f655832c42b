// Requests to a VMM's HTTP interface on a Unix socket, one at a time.
#pragma once

#include <optional>

#include "io/stream.h"
#include "io/task.h"
#include "vmm/http/response.h"

namespace sandpool::vmm::http {

struct Request {
  std::string_view method;
  std::string path;
  std::string body;  ///< JSON, or empty.
};
using Requests = std::vector<Request>;

/// A line for each.
std::string describe(const Requests& requests);

class Client {
 public:
  /// Connects when the first request is made, and keeps trying until the socket is there.
  Client(io::Loop& loop, std::string socket) : loop_(loop), socket_(std::move(socket)) {}

  /// Stops at the first that is refused. If the VMM ends instead, the task waits until it is cancelled.
  io::Task<> send(Requests requests);
  /// Likewise for one, and gives the body of its answer.
  io::Task<std::string> ask(Request request);

 private:
  io::Task<> connect();
  void receive(std::string_view bytes);

  io::Loop& loop_;
  std::string socket_;
  std::optional<io::Stream> stream_;
  ResponseReader responses_;
  std::optional<io::Promise<Response>> awaited_;
};

}  // namespace sandpool::vmm::http
