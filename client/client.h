// A blocking client of sandpoold. Use each from one thread at a time. Errors are thrown as sandpool::Failure.
#pragma once

#include <poll.h>

#include <functional>
#include <map>
#include <memory>
#include <set>

#include "core/fd.h"
#include "core/paths.h"
#include "protocol/frames.h"
#include "protocol/ops.h"

namespace sandpool {

class Client {
 public:
  using RequestId = uint64_t;
  /// `event` is stdout, stderr, data, progress or result.
  using OnOutput = std::function<void(std::string_view event, std::string_view data)>;

  /// Sandboxes that were not acquired as `detached` end with this object.
  explicit Client(const std::string& socket_path = socket_for_clients());

  /// A call fails with `timeout` if the daemon says nothing for this long. By default it waits for ever.
  void set_timeout(Millis silence) { timeout_ = silence; }
  /// Hears how many bytes each read or write of the socket has moved.
  void set_on_traffic(std::function<void(size_t)> on_traffic) { on_traffic_ = std::move(on_traffic); }
  /// Later requests are made for this tenant, unless they name their own.
  void set_tenant(std::string tenant) { tenant_ = std::move(tenant); }

  protocol::Acquired acquire(protocol::Acquire terms = {});
  void release(const std::string& sandbox);
  /// With `on_output`, output is streamed to it. With `stdin_fd`, that descriptor is the command's stdin.
  protocol::ExecResult exec(const std::string& sandbox, protocol::Exec command, OnOutput on_output = {},
                            int stdin_fd = -1);
  protocol::ExecResult run(protocol::Run command, OnOutput on_output = {}, int stdin_fd = -1);
  protocol::CodeResult run_code(const std::string& sandbox, protocol::RunCodeRequest code, OnOutput on_output = {});

  // Files of any size.
  void write_file(const std::string& sandbox, const std::string& path, std::string_view data);
  std::string read_file(const std::string& sandbox, const std::string& path);
  uint64_t upload(const std::string& sandbox, protocol::Create file, int from_fd);
  uint64_t download(const std::string& sandbox, protocol::ReadFile file, int to_fd);

  // A checkpoint is named by its id or its name.
  protocol::CheckpointInfo checkpoint(const std::string& sandbox, protocol::TakeCheckpoint naming = {});
  void restore(const std::string& sandbox, const std::string& checkpoint);
  std::vector<std::string> fork(const std::string& sandbox, uint64_t count = 1);
  /// All pages, oldest first.
  std::vector<protocol::CheckpointInfo> checkpoints(protocol::ListCheckpoints filter = {});
  uint64_t export_checkpoint(const std::string& checkpoint, int to_fd);
  protocol::CheckpointInfo import_checkpoint(int from_fd, protocol::TakeCheckpoint naming = {});

  /// `inputs` are the files whose sizes the request gives: its layers, and then its steps' copies.
  protocol::Built build_template(protocol::BuildTemplate request, std::span<const Fd> inputs, OnOutput on_output = {});

  // Any op of docs/protocol.md. Requests that are submitted before the next wait leave together and run concurrently.
  protocol::Value call(std::string_view op, protocol::Map arguments = {}, OnOutput on_output = {});
  RequestId submit(std::string_view op, protocol::Map arguments = {}, OnOutput on_output = {});
  protocol::Value wait(RequestId id);
  /// Waits, while sending what it reads from `fd` as the request's input.
  protocol::Value feed(RequestId id, int fd);
  using Sink = std::function<void(std::string)>;
  /// Like `call`, with what `produce` gives its sink as the request's input. The sink throws if the request has failed.
  protocol::Value pour(std::string_view op, protocol::Map arguments, const std::function<void(const Sink&)>& produce,
                       OnOutput on_output = {});
  /// Handles events and replies until `condition` holds.
  void wait_until(const std::function<bool()>& condition);
  /// Waits once, for the daemon or for any of `others`, whose `revents` it sets. It handles what the daemon has sent.
  void step(std::span<pollfd> others = {});
  /// Its events and its reply are dropped. It is not cancelled.
  void forget(RequestId id);
  bool done(RequestId id) const { return finished_.contains(id); }

 private:
  void give_up(RequestId id);
  void send_input(RequestId id, std::string data, bool last);
  /// Sends what the socket takes without waiting.
  void flush();
  void receive();
  bool handle_frames();

  std::string path_;
  Fd socket_;
  std::optional<Millis> timeout_;
  std::optional<std::string> tenant_;
  std::function<void(size_t)> on_traffic_;
  RequestId last_id_ = 0;
  ByteQueue unsent_;
  std::vector<pollfd> watched_;
  std::unique_ptr<char[]> buffer_;  // uninitialised, so that an idle client takes little memory
  protocol::FrameReader frames_;
  std::map<RequestId, OnOutput> open_;
  std::map<RequestId, Result<protocol::Value>> finished_;
  std::set<RequestId> open_sends_;
};

/// The arguments of an op that acts in a sandbox.
template <protocol::Message Arguments>
protocol::Map in_sandbox(const std::string& sandbox, Arguments arguments) {
  return protocol::to_map(protocol::InSandbox<Arguments>{std::move(arguments), sandbox});
}

}  // namespace sandpool
