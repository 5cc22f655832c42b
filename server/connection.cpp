#include "server/connection.h"

#include <algorithm>

#include "core/logs/log.h"
#include "core/text.h"
#include "io/unix_socket.h"
#include "server/checks.h"
#include "server/router.h"

namespace sandpool::server {
namespace {

/// After this many frames a client yields the loop to the others.
constexpr int kFramesPerTurn = 256;
/// A client that has only just connected is about to ask for something, and is not retired.
constexpr Millis kTimeForFirstRequests{250};

template <class T>
std::optional<T> take_field(protocol::Map& frame, std::string_view name) {
  protocol::Value value = protocol::take(frame, name);
  std::optional<T> field;
  if (!value.is_nil()) protocol::read_field(value, name, field);
  return field;
}

}  // namespace

Connection::Connection(io::Loop& loop, const Config& config, Router& router, uint64_t id, Fd socket,
                       io::Callback on_closed)
    : loop_(loop),
      config_(config),
      router_(router),
      id_(id),
      uid_(io::peer_uid(socket.get())),
      on_closed_(std::move(on_closed)),
      stream_(loop, std::move(socket),
              {.on_data =
                   [this](std::string_view bytes) {
                     attempt([&] { frames_.feed(bytes); });
                     pump();
                   },
               .on_end =
                   [this] {
                     read_to_end_ = true;
                     pump();
                   },
               .on_broken = [this] { on_hangup(); },
               .on_written = [this] { attempt([this] { on_written(); }); }}) {}

void Connection::attempt(const std::function<void()>& step) {
  try {
    step();
  } catch (const std::exception& exception) {
    log::error("a connection failed unexpectedly", {{"error", exception.what()}});
    close();
  }
}

bool Connection::at_limits(size_t times) const {
  return requests_.size() >= times * kMaxOpenRequests || held_ >= times * kMaxHeldInput;
}

bool Connection::full() const {
  if (hung_up_) return at_limits(2);
  return at_limits(stalled_ ? 2 : 1) || stream_.backlog() >= kMaxUnreadReplies;
}

void Connection::watch_for_stall() {
  if (!stall_timer_) stall_timer_.emplace(loop_);
  stall_timer_->after(kStall, [this] {
    stalled_ = true;
    pump();
  });
}

void Connection::schedule_pump() {
  if (std::exchange(pump_due_, true)) return;
  loop_.post(lifetime_.guard([this] {
    pump_due_ = false;
    pump();
  }));
}

void Connection::pump() {
  attempt([this] { start_requests(); });
}

// Requests start only here and never from within another's ending, so a long chain of `after` needs no deep stack.
void Connection::start_requests() {
  bool drained = false;
  for (int turns = 0; !closed_ && !drained; ++turns) {
    if (turns == kFramesPerTurn) {
      schedule_pump();
      break;
    }
    stalled_ = stalled_ && at_limits(1);
    if (!unblocked_.empty()) {
      const Unblocked next = std::move(unblocked_.front());
      unblocked_.pop_front();
      const auto request = next.request.lock();
      if (!request || request->ended()) continue;
      next.may_run
          ? router_.dispatch(request)
          : request->fail({Code::dependency_failed, cat("request ", next.after, " failed, so this one did not run")});
    } else if (full()) {
      if (hung_up_) close();
      if (!stalled_ && at_limits(1) && std::exchange(admitted_, false)) watch_for_stall();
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
  // The end of a retired connection's input is not the end of any request's.
  if (drained && read_to_end_ && (!retired_ || hung_up_ || quiet()) && !std::exchange(silent_, true)) {
    if (frames_.buffered() > 0 && !retired_)
      send(
          protocol::error_frame({}, {Code::bad_request, "the input ended in the middle of a frame; check its length"}));
    std::vector<std::shared_ptr<Request>> open;
    for (const auto& entry : requests_) open.push_back(entry.second.request);
    for (const auto& request : open) request->proceed();
  }
  finish_if_done();
}

bool Connection::is_proxy() const { return std::ranges::count(config_.proxy_uids, uid_) > 0; }

void Connection::admit(Result<protocol::Map> frame) {
  const bool crowded = at_limits(1);
  admitted_ = true;
  std::optional<uint64_t> id;
  std::shared_ptr<Request> request;
  std::optional<uint64_t> target;
  bool may_hold_input = true;
  try {
    protocol::Map& fields = frame.value();
    for (auto& [name, value] : fields) {
      if (name == "op" && value.text_if() != nullptr) may_hold_input = value.text() == "send";
      if (name == "request" && value.get_if<uint64_t>() != nullptr) target = value.number();
    }
    id = take_field<uint64_t>(fields, "id");
    if (!id) throw Failure(Code::bad_request, "field 'id' is required; give each request an unsigned integer");
    if (requests_.contains(*id)) {
      const uint64_t taken = *std::exchange(id, {});  // an answer under that id would pass for the other request's
      throw Failure(Code::bad_request, cat("id ", taken, " belongs to a request that is still open; use another"));
    }
    const auto op = take_field<std::string>(fields, "op");
    if (!op) throw Failure(Code::bad_request, "field 'op' is required; try \"ping\"");
    protocol::Value after = protocol::take(fields, "after");
    const auto tenant = take_field<std::string>(fields, "tenant");

    const size_t cost = protocol::footprint(fields);
    const bool may_name = tenant && bound_.empty() && is_proxy();
    // A tenant that is about to be refused must not reach the audit log.
    Owner owner{uid_, may_name && tenant->size() <= kLongestTenant ? *tenant : bound_};
    request = std::make_shared<Request>(*this, *id, *op, router_.find(*op), std::move(owner), std::move(fields), cost);
    requests_.emplace(*id, Open{request});
    router_.admit(*request);
    if (crowded && !request->route().op.has(protocol::kAlwaysTaken)) {
      throw Failure(Code::overloaded,
                    cat("this connection has ", kMaxOpenRequests, " requests open or ", format_size(kMaxHeldInput),
                        " of their input, and none is ending; cancel some, or send fewer at once"));
    }
    if (tenant && !bound_.empty())
      throw Failure(Code::permission_denied, "this connection is bound to a tenant; leave out the field 'tenant'");
    if ((tenant || !bound_.empty()) && !is_proxy())
      throw Failure(Code::permission_denied, cat("uid ", uid_, " may not name a tenant; add it to proxy_uids"));
    if (tenant) validate_tenant(*tenant);
    if (may_hold_input) queue_input(*request);
    if (after.is_nil()) return router_.dispatch(request);
    uint64_t earlier = 0;
    protocol::read_field(after, "after", earlier);
    order(request, earlier);
  } catch (const std::exception& exception) {
    if (request) {
      request->fail_with(exception);
    } else {
      send(protocol::error_frame(id, to_error(exception)));
      if (id) on_ended(*id, false);
    }
    if (may_hold_input) lose_input(target);
  }
}

// A `send` takes its place in its target's input as it arrives, even if `after` holds it back.
void Connection::queue_input(Request& sender) {
  auto arguments = sender.parse<protocol::OpNamed<"send">::Arguments>();
  const auto target = arguments.request != sender.id() ? find(arguments.request) : nullptr;
  if (!target)
    throw Failure(Code::not_found,
                  cat("request ", arguments.request, " is not open on this connection; see its reply"));
  target->add_input(sender, std::move(arguments.data.data), arguments.eof);
}

// With no target, the refused frame could have been meant for any request.
void Connection::lose_input(std::optional<uint64_t> target) {
  std::vector<std::shared_ptr<Request>> losers;
  if (!target) {
    for (const auto& entry : requests_) losers.push_back(entry.second.request);
  } else if (auto named = find(*target)) {
    losers.push_back(std::move(named));
  }
  for (const auto& request : losers) request->lose_input();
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
  if (closed_ || hung_up_) return;
  if (stream_.backlog() > kMaxBacklog && protocol::footprint(frame) > kSmallReply) {
    throw Failure(Code::overloaded,
                  cat("the request was carried out, but its result was dropped because ", format_size(kMaxBacklog),
                      " of replies are unread; read them sooner, or send fewer requests at once"));
  }
  protocol::append_frame(stream_.output(), frame);
}

void Connection::on_ended(uint64_t request, bool succeeded) {
  outcomes_.emplace_back(request, succeeded);
  if (outcomes_.size() > kRememberedOutcomes) outcomes_.pop_front();
  const auto node = requests_.extract(request);
  if (!node) return;
  if (node.mapped().awaits_room) awaiting_room_.remove(request);
  for (const auto& dependent : node.mapped().dependents) unblocked_.push_back({dependent, request, succeeded});
  if (paused_ || !unblocked_.empty()) schedule_pump();
}

void Connection::let_go(size_t bytes) {
  held_ -= bytes;
  if (paused_) schedule_pump();
}

bool Connection::room_for_output(uint64_t request) {
  if (has_turn_ == request) {
    has_turn_.reset();
    return true;
  }
  if (awaiting_room_.empty() && stream_.backlog() < kCongestedAt) return true;
  if (!std::exchange(requests_.at(request).awaits_room, true)) awaiting_room_.push_back(request);
  return false;
}

void Connection::collect(size_t bytes) {
  if (collected_ + bytes > kMaxCollected) {
    throw Failure(Code::overloaded, cat("this connection's open requests hold ", format_size(kMaxCollected),
                                        " of output; set `stream` and read it, or run fewer at once"));
  }
  collected_ += bytes;
}

void Connection::on_written() {
  while (!awaiting_room_.empty() && stream_.backlog() < kCongestedAt) {
    Open& next = requests_.at(awaiting_room_.front());
    awaiting_room_.pop_front();
    next.awaits_room = false;
    has_turn_ = next.request->id();
    std::shared_ptr(next.request)->proceed();
    has_turn_.reset();
  }
  if (paused_) schedule_pump();
  finish_if_done();
}

// What it sent before it left is still carried out, as far as that needs no waiting: a last `release`, for one.
void Connection::on_hangup() {
  hung_up_ = true;
  pump();
}

bool Connection::has_request_from_before(TimePoint time) const {
  return std::ranges::any_of(requests_, [&](const auto& entry) { return entry.second.request->arrived() < time; });
}

void Connection::retire_if_quiet() {
  if (!quiet() || closed_ || elapsed(opened_) < kTimeForFirstRequests) return;
  std::exchange(retired_, true) ? pump() : stream_.refuse_input();
}

void Connection::finish_if_done() {
  if (silent_ && (hung_up_ || quiet())) close();
}

void Connection::close() {
  if (std::exchange(closed_, true)) return;
  stream_.pause_reading(true);
  while (!requests_.empty()) std::shared_ptr(requests_.rbegin()->second.request)->abandon();
  std::exchange(on_closed_, nullptr)();
}

}  // namespace sandpool::server
