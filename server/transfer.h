// Requests whose bytes a worker reads or writes. A socket pair joins the two, so that neither runs ahead of the other.
#pragma once

#include <atomic>

#include "core/lifetime.h"
#include "io/stream.h"
#include "server/request.h"

namespace sandpool::server {

class Transfer : public Operation {
 public:
  explicit Transfer(Request& request);

  void cancel() override { request_.fail({Code::cancelled, "the request was cancelled"}); }
  void close() override;

 protected:
  /// Returns the worker's end.
  Fd connect(io::Stream::Events events);
  /// A client that neither reads nor sends for two minutes gives up its worker.
  void wait_for_client(bool waiting);

  Request& request_;
  std::optional<io::Stream> stream_;
  int socket_ = -1;
  Lifetime lifetime_;

 private:
  io::Timer stall_;
};

/// Passes the request's input on.
class Inbound : public Transfer {
 public:
  using Transfer::Transfer;

  void proceed() override;

 protected:
  Fd connect();

  bool sent_all_ = false;
};

/// For work that takes a while to stop. The answer waits for that, so that its name is free again by then.
class Cancellable : public Inbound {
 public:
  using Inbound::Inbound;

  void cancel() override { close(); }

  void close() override {
    *cancelled_ = true;
    Inbound::close();
  }

 protected:
  std::shared_ptr<std::atomic<bool>> cancelled_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace sandpool::server
