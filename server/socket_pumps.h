// Pumps for requests whose bytes a worker reads or writes. A socket pair joins the two, so neither runs ahead.
#pragma once

#include "io/stream.h"
#include "server/request.h"

namespace sandpool::server {

class SocketPump : public Pump {
 public:
  /// The worker's end. Once only.
  Fd take_socket() { return std::move(theirs_); }
  void close() override;

 protected:
  SocketPump(Request& request, io::Stream::Events events);
  ~SocketPump() = default;

  /// A client that neither reads nor sends for two minutes gives up its worker.
  void wait_for_client(bool waiting);

  std::optional<io::Stream> stream_;
  int socket_ = -1;

 private:
  Fd theirs_;
  io::Timer stall_;
};

/// From the request's input to the worker.
class InputPump final : public SocketPump {
 public:
  enum class Cancel { at_any_time, until_input_ends };

  explicit InputPump(Request& request, Cancel cancel = Cancel::at_any_time);

  void proceed() override;
  bool take_cancel() override { return cancel_ == Cancel::until_input_ends && sent_all_; }

 private:
  Cancel cancel_;
  bool sent_all_ = false;
};

/// From the worker to the request's `data` events.
class OutputPump final : public SocketPump {
 public:
  explicit OutputPump(Request& request);

  /// Gives the number of bytes, once the worker has closed its end and all have been sent.
  io::Task<uint64_t> finish() { return finished_.task(); }
  void proceed() override;

 private:
  io::Promise<uint64_t> finished_;
  std::string unsent_;
  uint64_t size_ = 0;
  bool read_all_ = false;
};

}  // namespace sandpool::server
