#include "client/client.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>

#include "core/text.h"
#include "io/unix_socket.h"
#include "protocol/replies.h"

namespace sandpool {
namespace {

using protocol::Map;
using protocol::Value;

constexpr size_t kChunk = 256 * kKiB;
constexpr size_t kSendsInFlight = 4;
constexpr auto kConnectPatience = std::chrono::seconds(10);

Fd connect_to_daemon(const std::string& path) {
  try {
    return io::connect_to(path, kConnectPatience);
  } catch (const Failure& failure) {
    const bool denied = failure.error().code == Code::permission_denied;
    throw Failure(Code::unavailable,
                  cat(failure.what(), denied ? "; join the socket's group, or widen the daemon's socket_mode"
                                             : "; start sandpoold, or set SANDPOOL_SOCKET"));
  }
}

}  // namespace

Client::Client(const std::string& socket_path)
    : path_(socket_path),
      socket_(connect_to_daemon(socket_path)),
      buffer_(std::make_unique_for_overwrite<char[]>(kChunk)),
      frames_(protocol::kMaxFrame, protocol::kMaxFrame) {}

protocol::Acquired Client::acquire(protocol::Acquire terms) {
  return protocol::from_result<protocol::Acquired>(call("acquire", protocol::to_map(std::move(terms))));
}

void Client::release(const std::string& sandbox) { call("release", {{"sandbox", sandbox}}); }

protocol::ExecResult Client::exec(const std::string& sandbox, protocol::Exec command, OnOutput on_output,
                                  int stdin_fd) {
  command.stream = on_output != nullptr;
  command.stdin_open = stdin_fd >= 0;
  const RequestId id = submit("exec", in_sandbox(sandbox, std::move(command)), std::move(on_output));
  return protocol::from_result<protocol::ExecResult>(feed(id, stdin_fd));
}

protocol::ExecResult Client::run(protocol::Run command, OnOutput on_output, int stdin_fd) {
  command.stream = on_output != nullptr;
  command.stdin_open = stdin_fd >= 0;
  const RequestId id = submit("run", protocol::to_map(std::move(command)), std::move(on_output));
  return protocol::from_result<protocol::ExecResult>(feed(id, stdin_fd));
}

void Client::write_file(const std::string& sandbox, const std::string& path, std::string_view data) {
  const bool stream = data.size() > kChunk;
  const auto next_chunk = [&] {
    std::string chunk(data.substr(0, kChunk));
    data.remove_prefix(chunk.size());
    return chunk;
  };
  const RequestId id =
      submit("write_file",
             {{"sandbox", sandbox}, {"path", path}, {"stream", stream}, {"data", protocol::Bytes{next_chunk()}}});
  while (!data.empty() && !done(id)) {
    std::string chunk = next_chunk();
    send_input(id, std::move(chunk), data.empty());
    wait_until([&] { return open_sends_.size() < kSendsInFlight || done(id); });
  }
  wait(id);
}

std::string Client::read_file(const std::string& sandbox, const std::string& path) {
  std::string contents;
  call("read_file", {{"sandbox", sandbox}, {"path", path}, {"stream", true}},
       [&](std::string_view /*event*/, std::string_view data) { contents += data; });
  return contents;
}

uint64_t Client::upload(const std::string& sandbox, protocol::Create file, int from_fd) {
  const RequestId id = submit("write_file", in_sandbox(sandbox, protocol::WriteRequest{{std::move(file)}, {}, true}));
  return feed(id, from_fd)["size"].number();
}

uint64_t Client::download(const std::string& sandbox, protocol::ReadFile file, int to_fd) {
  const std::string name = "the copy of " + quote(file.path);
  const auto save = [&](std::string_view /*event*/, std::string_view data) { write_all(to_fd, data, name); };
  return call("read_file", in_sandbox(sandbox, protocol::ReadRequest{std::move(file), {true}}), save)["size"].number();
}

protocol::CheckpointInfo Client::checkpoint(const std::string& sandbox, protocol::TakeCheckpoint naming) {
  return protocol::from_result<protocol::CheckpointInfo>(call("checkpoint", in_sandbox(sandbox, std::move(naming))));
}

void Client::restore(const std::string& sandbox, const std::string& checkpoint) {
  call("restore", {{"sandbox", sandbox}, {"checkpoint", checkpoint}});
}

std::vector<std::string> Client::fork(const std::string& sandbox, uint64_t count) {
  return protocol::from_result<protocol::Forked>(call("fork", {{"sandbox", sandbox}, {"count", count}})).sandboxes;
}

std::vector<protocol::CheckpointInfo> Client::checkpoints(protocol::ListCheckpoints filter) {
  std::vector<protocol::CheckpointInfo> all;
  while (true) {
    const auto page =
        protocol::from_result<protocol::CheckpointList>(call("list_checkpoints", protocol::to_map(filter)));
    all.insert(all.end(), page.checkpoints.begin(), page.checkpoints.end());
    if (!page.more || all.empty()) return all;
    filter.created_after_ms = all.back().created_ms;
  }
}

uint64_t Client::export_checkpoint(const std::string& checkpoint, int to_fd) {
  const auto save = [&](std::string_view /*event*/, std::string_view data) { write_all(to_fd, data, "the export"); };
  return call("export_checkpoint", {{"checkpoint", checkpoint}}, save)["size"].number();
}

protocol::CheckpointInfo Client::import_checkpoint(int from_fd, protocol::TakeCheckpoint naming) {
  const RequestId id = submit("import_checkpoint", protocol::to_map(protocol::Import{std::move(naming), {}, true}));
  return protocol::from_result<protocol::CheckpointInfo>(feed(id, from_fd));
}

protocol::Built Client::build_template(protocol::BuildTemplate request, std::span<const Fd> inputs,
                                       OnOutput on_output) {
  request.stream = true;
  const auto produce = [&](const Sink& send) {
    std::string chunk(kChunk, '\0');
    for (const Fd& file : inputs) {
      for (uint64_t offset = 0; offset < size_of(file); offset += kChunk)
        send(std::string(read_at(file, offset, chunk, "the template's files")));
    }
  };
  return protocol::from_result<protocol::Built>(
      pour("build_template", protocol::to_map(std::move(request)), produce, std::move(on_output)));
}

Value Client::pour(std::string_view op, Map arguments, const std::function<void(const Sink&)>& produce,
                   OnOutput on_output) {
  const RequestId id = submit(op, std::move(arguments), std::move(on_output));
  try {
    produce([&](std::string data) {
      if (done(id)) return void(finished_.at(id).value());
      send_input(id, std::move(data), false);
      flush();
      wait_until([&] { return open_sends_.size() < kSendsInFlight || done(id); });
    });
  } catch (...) {
    finished_.erase(id);
    give_up(id);
    throw;
  }
  if (!done(id)) send_input(id, "", true);
  return wait(id);
}

// Its callback may refer to what an exception is about to destroy, and nobody will collect its reply.
void Client::give_up(RequestId id) {
  open_.erase(id);
  open_.erase(submit("cancel", {{"request", id}}));
  flush();
}

Value Client::call(std::string_view op, Map arguments, OnOutput on_output) {
  return wait(submit(op, std::move(arguments), std::move(on_output)));
}

protocol::CodeResult Client::run_code(const std::string& sandbox, protocol::RunCodeRequest code, OnOutput on_output) {
  code.stream = on_output != nullptr;
  return protocol::from_result<protocol::CodeResult>(
      call("run_code", in_sandbox(sandbox, std::move(code)), std::move(on_output)));
}

Client::RequestId Client::submit(std::string_view op, Map arguments, OnOutput on_output) {
  if (tenant_ && std::ranges::count(arguments, "tenant", &Map::value_type::first) == 0)
    arguments.emplace_back("tenant", *tenant_);
  std::string frame;
  protocol::append_frame(frame, protocol::request_frame(++last_id_, op, std::move(arguments)));
  unsent_.append(frame);
  open_.emplace(last_id_, std::move(on_output));
  return last_id_;
}

Value Client::wait(RequestId id) { return feed(id, -1); }

Value Client::feed(RequestId id, int fd) {
  if (!open_.contains(id) && !done(id))
    throw Failure(Code::bad_request, cat("request ", id, " is not waiting to be collected"));
  try {
    while (!done(id)) {
      pollfd input{open_sends_.size() < kSendsInFlight ? fd : -1, POLLIN, 0};
      step({&input, 1});
      if (input.revents == 0) continue;
      const ssize_t got = read(fd, buffer_.get(), kChunk);
      if (got < 0 && (errno == EINTR || errno == EAGAIN)) continue;
      send_input(id, std::string(buffer_.get(), check(got, "cannot read the input")), got == 0);
      if (got == 0) fd = -1;
    }
  } catch (...) {
    give_up(id);
    throw;
  }
  return std::move(finished_.extract(id).mapped().value());
}

void Client::wait_until(const std::function<bool()>& condition) {
  while (!condition()) step();
}

// If a `send` fails, so does its request, whose reply says why.
void Client::send_input(RequestId id, std::string data, bool last) {
  Map fields{{"request", id}, {"eof", last}};
  fields.emplace_back("data", protocol::Bytes{std::move(data)});
  const RequestId send = submit("send", std::move(fields));
  open_.erase(send);
  open_sends_.insert(send);
}

void Client::flush() {
  if (unsent_.empty()) return;
  const ssize_t sent = send(socket_.get(), unsent_.view().data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent > 0) unsent_.consume(sent);
  if (sent > 0 && on_traffic_) on_traffic_(sent);
  if (sent < 0 && errno != EAGAIN && errno != EINTR) unsent_.clear();  // what the daemon said last tells why
}

void Client::forget(RequestId id) {
  open_.erase(id);
  finished_.erase(id);
}

void Client::step(std::span<pollfd> others) {
  flush();
  if (frames_.buffered() > 0 && handle_frames()) return;  // left over when a callback threw
  const auto events = static_cast<short>(unsent_.empty() ? POLLIN : POLLIN | POLLOUT);
  watched_.assign(others.begin(), others.end());
  watched_.push_back({socket_.get(), events, 0});
  const int patience = timeout_ ? static_cast<int>(std::min<int64_t>(timeout_->count(), INT_MAX)) : -1;
  if (poll(watched_.data(), watched_.size(), patience) == 0) {
    throw Failure(Code::timeout, cat("the daemon at ", path_, " said nothing for ", format_duration(Millis(patience))));
  }
  std::copy_n(watched_.begin(), others.size(), others.begin());
  if ((watched_.back().revents & ~POLLOUT) != 0) receive();
}

void Client::receive() {
  const ssize_t got = recv(socket_.get(), buffer_.get(), kChunk, MSG_DONTWAIT);
  if (got < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (got <= 0)
    throw Failure(Code::unavailable, cat("the daemon at ", path_,
                                         " closed the connection; see its log. After a crash or an upgrade, commands "
                                         "run on in their sandboxes, and `processes` lists them"));
  if (on_traffic_) on_traffic_(got);
  frames_.feed({buffer_.get(), static_cast<size_t>(got)});
  handle_frames();
}

bool Client::handle_frames() {
  bool any = false;
  while (auto frame = frames_.next()) {
    any = true;
    protocol::Reply reply = protocol::parse_reply(std::move(frame->value()));
    if (!reply.id)
      throw Failure(reply.outcome.ok() ? Error{Code::internal, "the daemon sent a reply with no id"}
                                       : reply.outcome.error());
    const auto open = open_.find(*reply.id);
    if (open == open_.end()) {
      open_sends_.erase(*reply.id);
    } else if (reply.event.empty()) {
      open_.erase(open);
      finished_.emplace(*reply.id, std::move(reply.outcome));
    } else if (open->second) {
      open->second(reply.event, reply.data.data);
    }
  }
  return any;
}

}  // namespace sandpool
