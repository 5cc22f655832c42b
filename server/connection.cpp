#include "server/connection.h"

#include <algorithm>

#include "core/log.h"
#include "io/unix_socket.h"
#include "server/ops.h"

namespace sandpool::server {
namespace {

/// After this many frames a client yields the loop to the others.
constexpr int kFramesPerTurn = 256;
/// A decoded element takes this much memory, however small it was on the wire.
constexpr size_t kElementCost = 64;
constexpr size_t kLongestTenant = 256;

template <class T>
std::optional<T> take_field(protocol::Map& frame, std::string_view name) {
  protocol::Value value = protocol::take(frame, name);
  std::optional<T> field;
  if (!value.is_nil()) protocol::read_field(value, name, field);
  return field;
}

size_t count_elements(const protocol::Map& map);

size_t count_elements(const protocol::Value& value) {
  size_t count = 1;
  if (const auto* map = value.get_if<protocol::Map>()) count += count_elements(*map);
  if (const auto* items = value.get_if<protocol::Array>()) {
    for (const protocol::Value& item : *items) count += count_elements(item);
  }
  return count;
}

size_t count_elements(const protocol::Map& map) {
  size_t count = 0;
  for (const auto& entry : map) count += count_elements(entry.second);
  return count;
}

}  // namespace

Connection::Connection(Services& services, uint64_t id, Fd socket, io::Task on_closed)
    : services_(services),
      id_(id),
      uid_(io::peer_uid(socket.get())),
      on_closed_(std::move(on_closed)),
      stream_(services.loop, std::move(socket),
              {.on_data =
                   [this](std::string_view bytes) {
                     frames_.feed(bytes);
                     pump();
                   },
               .on_end =
                   [this] {
                     read_to_end_ = true;
                     pump();
                   },
               .on_broken = [this] { close(); },
               .on_written = [this] { on_written(); }}) {}

bool Connection::full() const {
  return requests_.size() >= kMaxOpenRequests || held_ >= kMaxHeldInput || stream_.backlog() >= kMaxUnreadReplies;
}

void Connection::schedule_pump() {
  if (std::exchange(pump_due_, true)) return;
  services_.loop.post(lifetime_.guard([this] {
    pump_due_ = false;
    pump();
  }));
}

// Requests start only here and never from within another's ending, so a long chain of `after` needs no deep stack.
void Connection::pump() {
  bool drained = false;
  for (int turns = 0; !closed_ && !drained; ++turns) {
    if (turns == kFramesPerTurn) {
      schedule_pump();
      break;
    }
    if (!unblocked_.empty()) {
      const Unblocked next = std::move(unblocked_.front());
      unblocked_.pop_front();
      const auto request = next.request.lock();
      if (!request || request->ended()) continue;
      next.may_run
          ? dispatch(*request)
          : request->fail({Code::dependency_failed, cat("request ", next.after, " failed, so this one did not run")});
    } else if (full()) {
      if (hung_up_) close();
      break;
    } else if (auto frame = frames_.next()) {
      admit(std::move(*frame));
    } else {
      drained = true;
    }
  }
  if (closed_) return;
  paused_ = !drained;
  stream_.pause_reading(paused_);
  if (drained && read_to_end_ && !std::exchange(silent_, true)) {
    if (frames_.buffered() > 0)
      send(
          protocol::error_frame({}, {Code::bad_request, "the input ended in the middle of a frame; check its length"}));
    std::vector<std::shared_ptr<Request>> open;
    for (const auto& entry : requests_) open.push_back(entry.second.request);
    for (const auto& request : open) request->proceed();
  }
  finish_if_done();
}

void Connection::admit(protocol::Frame frame) {
  std::optional<uint64_t> id;
  std::shared_ptr<Request> request;
  try {
    protocol::Map& fields = frame.message.value();
    id = take_field<uint64_t>(fields, "id");
    if (!id) throw Failure(Code::bad_request, "field 'id' is required; give each request an unsigned integer");
    const auto op = take_field<std::string>(fields, "op");
    if (!op) throw Failure(Code::bad_request, "field 'op' is required; try \"ping\"");
    if (requests_.contains(*id))
      throw Failure(Code::bad_request, cat("id ", *id, " belongs to a request that is still open; use another"));
    protocol::Value after = protocol::take(fields, "after");
    const auto tenant = take_field<std::string>(fields, "tenant");

    const size_t cost = frame.size + count_elements(fields) * kElementCost;
    request = std::make_shared<Request>(*this, *id, *op, Owner{uid_, tenant.value_or("")}, std::move(fields), cost);
    requests_.emplace(*id, Open{request});
    check_op(*op, services_.draining);
    if (tenant && std::ranges::count(services_.config.proxy_uids, uid_) == 0) {
      throw Failure(Code::permission_denied, cat("uid ", uid_, " may not name a tenant; add it to proxy_uids"));
    }
    if (tenant && tenant->size() > kLongestTenant)
      throw Failure(Code::bad_request, cat("a tenant has at most ", kLongestTenant, " bytes"));
    if (after.is_nil()) return dispatch(*request);
    uint64_t earlier = 0;
    protocol::read_field(after, "after", earlier);
    order(request, earlier);
  } catch (const Failure& failure) {
    if (request) return request->fail(failure.error());
    send(protocol::error_frame(id, failure.error()));
    if (id && !requests_.contains(*id)) on_ended(*id, false);
  }
}

void Connection::order(const std::shared_ptr<Request>& request, uint64_t after) {
  if (const auto open = requests_.find(after); open != requests_.end() && after != request->id()) {
    auto& dependents = open->second.dependents;
    if (dependents.size() >= 2 * kMaxOpenRequests)
      std::erase_if(dependents, [](const auto& gone) { return gone.expired(); });
    return dependents.push_back(request);
  }
  const auto succeeded = outcome(after);
  if (!succeeded) {
    throw Failure(Code::not_found,
                  cat("`after` names request ", after, ", which is neither open nor among this connection's last ",
                      kRememberedOutcomes));
  }
  unblocked_.push_back({request, after, *succeeded});
}

std::optional<bool> Connection::outcome(uint64_t request) const {
  const auto found =
      std::find_if(outcomes_.rbegin(), outcomes_.rend(), [&](const auto& known) { return known.first == request; });
  return found != outcomes_.rend() ? std::optional(found->second) : std::nullopt;
}

std::shared_ptr<Request> Connection::find(uint64_t request) const {
  const auto found = requests_.find(request);
  return found != requests_.end() ? found->second.request : nullptr;
}

void Connection::send(const protocol::Map& frame) {
  if (closed_) return;
  protocol::append_frame(stream_.output(), frame);
  if (stream_.backlog() <= kMaxBacklog) return;
  services_.loop.post(lifetime_.guard([this] {
    if (!closed_) log::warning("closing a connection that does not read its replies", {{"uid", uid_}});
    close();
  }));
}

void Connection::on_ended(uint64_t request, bool succeeded) {
  outcomes_.emplace_back(request, succeeded);
  if (outcomes_.size() > kRememberedOutcomes) outcomes_.pop_front();
  awaiting_room_.erase(request);
  const auto node = requests_.extract(request);
  if (!node) return;
  for (const auto& dependent : node.mapped().dependents) unblocked_.push_back({dependent, request, succeeded});
  // Its operation may be on the stack. A request without one is kept alive by whoever is answering it.
  if (node.mapped().request->has_operation()) services_.loop.post([kept = node.mapped().request] {});
  if (paused_ || !unblocked_.empty()) schedule_pump();
}

void Connection::let_go(size_t bytes) {
  held_ -= bytes;
  if (paused_) schedule_pump();
}

bool Connection::room_for_output(uint64_t request) {
  if (stream_.backlog() < kCongestedAt) return true;
  awaiting_room_.insert(request);
  return false;
}

void Connection::collect(size_t bytes) {
  if (collected_ + bytes > kMaxCollected) {
    throw Failure(Code::overloaded, cat("this connection's open requests have collected ", format_size(kMaxCollected),
                                        " of output; set `stream`, or run fewer at once"));
  }
  collected_ += bytes;
}

void Connection::on_written() {
  if (stream_.backlog() < kCongestedAt) {
    for (const uint64_t id : std::exchange(awaiting_room_, {})) {
      if (const auto request = find(id)) request->proceed();
    }
  }
  if (paused_) schedule_pump();
  finish_if_done();
}

// What it sent before it left is still carried out, as far as that needs no waiting: a last `release`, for one.
void Connection::on_hangup() {
  hung_up_ = true;
  pump();
}

void Connection::finish_if_done() {
  if (silent_ && (hung_up_ || quiet())) close();
}

void Connection::close() {
  if (std::exchange(closed_, true)) return;
  stream_.pause_reading(true);
  while (!requests_.empty()) std::shared_ptr(requests_.rbegin()->second.request)->abandon();
  services_.leases.end_held_by(id_);
  services_.loop.post(std::move(on_closed_));
}

}  // namespace sandpool::server
