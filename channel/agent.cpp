#include "channel/agent.h"

#include <fcntl.h>

#include <algorithm>
#include <array>

#include "core/text.h"
#include "protocol/ops.h"

namespace sandpool::channel {
namespace {

namespace wire = protocol::guest;
using protocol::Map;

constexpr int kBeatsPerTimeout = 3;
constexpr size_t kLongestMessage = 2 * kKiB;
/// Input takes to the lane once there has been this much, and if it comes in pieces of some size.
constexpr size_t kBulkFrom = 128 * kKiB;
constexpr size_t kSmallestBulkPiece = 16 * kKiB;
/// Nobody sees a file before its end, but a command may be waiting for its input.
constexpr Millis kFileLinger{100};
constexpr Millis kStdinLinger{2};
/// The footprint of an event, apart from the output that it pays credit for.
constexpr size_t kLargestEnvelope = 2 * kKiB;
/// The other codes speak of the daemon, the sandbox or a checkpoint, and clients act on them.
constexpr std::array kGuestCodes{Code::bad_request,       Code::not_found, Code::overloaded, Code::timeout,
                                 Code::unsupported,       Code::cancelled, Code::conflict,   Code::too_large,
                                 Code::permission_denied, Code::no_space,  Code::io_error};

[[noreturn]] void violation(const std::string& what) { throw Failure(Code::sandbox_lost, what); }

Error tamed(const Error& error) {
  return {std::ranges::count(kGuestCodes, error.code) > 0 ? error.code : Code::internal,
          printable(error.message.substr(0, kLongestMessage)), printable(error.errno_name.substr(0, 32)),
          error.may_have_started};
}

}  // namespace

void Agent::Call::took_input(size_t bytes) { free_events = std::min(free_events + bytes, 2 * wire::kMaxInputWindow); }

void Agent::Call::spend_free_event() {
  if (free_events == 0) violation("it floods a call with events that nobody asked for");
  --free_events;
}

Agent::Agent(io::Loop& loop, Events events, bool batching, Fd lane)
    : loop_(loop),
      on_lost_(std::move(events.on_lost)),
      may_be_held_up_(std::move(events.may_be_held_up)),
      heartbeat_(loop) {
  channel_.emplace(
      loop,
      Channel::Events{
          .connect = std::move(events.connect),
          .on_frame = [this](Map frame) { receive(std::move(frame)); },
          .on_violation = [this](const std::string& what) { on_lost_("its agent broke the protocol: " + what); },
          .may_go_unanswered = events.may_go_unanswered,
          .starts_idle = events.starts_idle},
      batching);
  if (!lane || !batching) return;
  upload_.emplace(loop, lane_.emplace(loop, std::move(lane)),
                  LaneUpload::Events{.announce =
                                         [this](CallId id, wire::LanePiece piece) {
                                           lane_bytes_ += piece.bytes;
                                           channel_->send(protocol::request_frame(id, "lane", protocol::to_map(piece)));
                                         },
                                     .on_room = [this](CallId id) { offer_input_room(id); },
                                     .on_failure = [this](const Error& error) { on_lost_(error.message); }});
}

Channel::Counters Agent::counters() const {
  Channel::Counters counters = channel_ ? channel_->counters() : Channel::Counters{};
  counters.lane_bytes = channel_ ? lane_bytes_ : 0;
  return counters;
}

Agent::CallId Agent::call(std::string_view op, Map arguments, Handler handler) {
  if (closed_) throw Failure(*closed_);
  if (op != "ping" && op != "set_clock" && op != "hold_processes" &&
      (calls_.size() >= kMaxCalls || channel_->backlog() > kMaxBacklog)) {
    throw Failure(Code::overloaded, cat("the sandbox has ", calls_.size(), " requests open and ",
                                        format_size(channel_->backlog()), " unread; wait for some to end"));
  }
  const CallId id = ++last_id_;
  const protocol::OpInfo info = protocol::agent_op(op);
  Call call{.handler = std::make_shared<Handler>(std::move(handler)),
            .transfer = info.has(protocol::kFileTransfer),
            .unsent = protocol::request_frame(id, op, std::move(arguments)),
            .takes_bulk = info.has(protocol::kBulkInput),
            .op = info};
  call.input_credit = call.takes_bulk ? wire::kInputWindow : 0;
  if (call.transfer && turns_.size() == kMaxTransfers) {
    waiting_transfers_.insert(id);
  } else {
    send(id, call);
  }
  calls_.emplace(id, std::move(call));
  return id;
}

io::Task<protocol::Value> Agent::ask(std::string_view op, Map arguments, OnOutput on_output) {
  const CallId id = next_id();
  const io::Promise<protocol::Value> answer(loop_, [this, id] { abandon(id); });
  Handler handler{.on_done = [answer](Result<protocol::Value> outcome) { answer.set(std::move(outcome)); }};
  handler.on_output = [this, id, answer, on_output = std::move(on_output)](std::string_view event,
                                                                           const std::string& data) {
    try {
      if (on_output) on_output(event, data);
      consumed(id, data.size());
    } catch (const Failure& failure) {
      answer.set(failure.error());
      abandon(id);
    }
  };
  call(op, std::move(arguments), std::move(handler));
  co_return co_await answer.task();
}

void Agent::send(CallId id, Call& call) {
  waiting_transfers_.erase(id);
  channel_->send(call.unsent);
  call.unsent = Map();
  if (call.transfer) turns_.insert(id);
}

Agent::Call* Agent::find_sent(CallId id) {
  const auto found = calls_.find(id);
  return !closed_ && found != calls_.end() && found->second.unsent.empty() ? &found->second : nullptr;
}

size_t Agent::write(CallId id, std::string_view data) {
  Call* call = find_sent(id);
  if (call == nullptr) return 0;
  const bool bulk =
      call->takes_bulk && data.size() >= kSmallestBulkPiece && call->input_sent + data.size() >= kBulkFrom;
  if (upload_ && (upload_->owner() == id || (upload_->owner() == 0 && bulk))) {
    call->input_sent = kBulkFrom;
    const size_t taken = upload_->write(id, data, call->transfer ? kFileLinger : kStdinLinger);
    call->took_input(taken);
    return taken;
  }
  const size_t size = std::min(data.size(), call->input_credit);
  call->input_sent += size;
  call->input_credit -= size;
  call->took_input(size);
  for (size_t at = 0; at < size; at += wire::kMaxChunk) {
    Map fields;
    fields.emplace_back("data", protocol::Bytes{std::string(data.substr(at, std::min(size - at, wire::kMaxChunk)))});
    channel_->send(protocol::request_frame(id, "data", std::move(fields)));
  }
  return size;
}

bool Agent::end_input(CallId id) {
  if (find_sent(id) == nullptr) return false;
  if (upload_ && upload_->owner() == id) {
    upload_->flush();
    return false;
  }
  channel_->send(protocol::request_frame(id, "eof", {}));
  return true;
}

void Agent::offer_input_room(CallId id) {
  const Call* call = find_sent(id);
  if (const auto handler = call != nullptr ? call->handler : nullptr; handler && handler->on_input_room)
    handler->on_input_room();
}

bool Agent::free_slot(CallId id) {
  const auto taken = std::ranges::find(taken_slots_, id, &std::pair<CallId, uint64_t>::first);
  if (closed_ || taken == taken_slots_.end()) return false;
  channel_->send(protocol::request_frame(0, "lane_free", {{"slot", taken->second}}));
  taken_slots_.erase(taken);
  return true;
}

void Agent::consumed(CallId id, size_t bytes) {
  if (bytes > wire::kMaxChunk && free_slot(id)) return;
  Call* call = find_sent(id);
  if (call == nullptr) return;
  call->owed += bytes + wire::kEventCost;
  if (call->owed < wire::kOutputWindow / 2) return;  // so a short command costs no credit frame at all
  call->output_credit += static_cast<int64_t>(call->owed);
  channel_->send(protocol::request_frame(id, "credit", {{"bytes", std::exchange(call->owed, 0)}}));
}

void Agent::cancel(CallId id) {
  if (find_sent(id) != nullptr) return channel_->send(protocol::request_frame(id, "cancel", {}));
  if (waiting_transfers_.contains(id)) finish(id, Error{Code::cancelled, "the request was cancelled"});
}

void Agent::abandon(CallId id) {
  while (free_slot(id)) {
  }
  const auto found = calls_.find(id);
  if (found == calls_.end()) return end_turn(id);
  found->second.handler = std::make_shared<Handler>();
  cancel(id);
}

void Agent::receive(Map frame) {
  silent_beats_ = 0;
  const size_t footprint = protocol::footprint(frame);
  protocol::Reply reply = protocol::parse_reply(std::move(frame));
  const bool pays = reply.event != "credit" && reply.event != "lane_free" && !reply.slot;
  if (!reply.event.empty() && footprint > kLargestEnvelope + (pays ? reply.data.data.size() : 0))
    violation(cat("it padded the event ", quote(reply.event)));
  if (upload_ && reply.event == "lane_free") return upload_->on_freed();
  const CallId id = reply.id.value_or(0);
  Call* call = find_sent(id);
  if (call == nullptr) violation(cat("it answered call ", id, ", which is not open"));
  if (reply.event.empty()) return finish(id, std::move(reply.outcome));
  if (reply.event != "credit") return receive_output(id, *call, std::move(reply));
  call->spend_free_event();
  call->input_credit =
      std::min(call->input_credit + std::min(reply.bytes, wire::kMaxInputWindow), wire::kMaxInputWindow);
  if (channel_->backlog() > 2 * kMaxBacklog) violation("it asks for data that it does not read");
  offer_input_room(id);
}

void Agent::receive_output(CallId id, Call& call, protocol::Reply reply) {
  const bool is_expected = reply.event == "stdout" || reply.event == "stderr" ? call.op.has(protocol::kConsoleOutput)
                           : reply.event == "data"
                               ? call.op.has(protocol::kDataOutput)
                               : reply.event == wire::kOutcomeEvent && call.op.has(protocol::kCodeOutput);
  if (!is_expected) violation(cat("it sent the event ", quote(reply.event), " to a call that has no such event"));
  if (channel_->backlog() > 2 * kMaxBacklog) violation("it does not read what it is sent");
  if (reply.slot) return fetch_from_lane(id, std::move(reply.event), *reply.slot, reply.bytes);
  const size_t size = reply.data.data.size();
  if (call.output_credit <= 0 || size > wire::kMaxChunk) violation("it sent more than its credit allows");
  call.output_credit -= static_cast<int64_t>(size + wire::kEventCost);
  if (const auto handler = call.handler; handler->on_output)
    handler->on_output(reply.event, std::move(reply.data.data));
}

// The channel waits meanwhile, which keeps each call's frames in order.
void Agent::fetch_from_lane(CallId id, std::string event, uint64_t slot, uint64_t size) {
  if (!lane_ || slot < wire::kSlotsEachWay || slot >= 2 * wire::kSlotsEachWay || size <= wire::kMaxChunk ||
      size > wire::kLaneSlot || std::ranges::count(taken_slots_, slot, &std::pair<CallId, uint64_t>::second) > 0) {
    violation(cat("it named ", size, " bytes in slot ", slot, " of the lane, which it may not use"));
  }
  if (Call& call = calls_.at(id); !call.handler->on_output) {
    call.spend_free_event();
    return channel_->send(protocol::request_frame(0, "lane_free", {{"slot", slot}}));
  }
  taken_slots_.emplace_back(id, slot);
  lane_bytes_ += size;
  const auto deliver = [this, id, event = std::move(event)](Result<std::string> data) {
    if (!data.ok()) return on_lost_(data.error().message);
    if (const auto handler = calls_.at(id).handler; handler->on_output)
      handler->on_output(event, std::move(data.value()));
    if (channel_) channel_->resume();
  };
  try {
    lane_->read(slot * wire::kLaneSlot, size, deliver);
    channel_->pause();
  } catch (const std::bad_alloc& exception) {
    // That is the daemon's lack, and no fault of the guest's.
    const auto handler = calls_.at(id).handler;
    abandon(id);
    if (handler->on_done) handler->on_done(to_error(exception));
  }
}

void Agent::finish(CallId id, Result<protocol::Value> outcome) {
  const Call call = std::move(calls_.extract(id).mapped());
  waiting_transfers_.erase(id);
  if (!outcome.ok()) outcome = tamed(outcome.error());
  call.handler->on_done ? call.handler->on_done(std::move(outcome)) : end_turn(id);
}

void Agent::end_turn(CallId ended) {
  if (turns_.erase(ended) == 0) return;
  while (!closed_ && turns_.size() < kMaxTransfers && !waiting_transfers_.empty()) {
    const CallId id = *waiting_transfers_.begin();
    const auto handler = calls_.at(id).handler;
    try {
      send(id, calls_.at(id));
    } catch (const Failure& failure) {
      calls_.erase(id);
      if (handler->on_done) handler->on_done(failure.error());
      continue;
    }
    if (handler->on_input_room) handler->on_input_room();
  }
}

void Agent::expect_heartbeat(Millis timeout) {
  heartbeat_.after(timeout / kBeatsPerTimeout, [this, timeout] { beat(timeout); });
}

void Agent::stop_heartbeat() {
  heartbeat_.cancel();
  silent_beats_ = 0;
}

void Agent::reconnect() {
  if (channel_) channel_->reconnect();
}

void Agent::set_quiet(bool quiet) {
  if (channel_) channel_->set_quiet(quiet);
}

bool Agent::busy() const {
  return std::ranges::any_of(
      calls_, [](const auto& call) { return call.second.handler->on_done && !call.second.handler->standing; });
}

Fd Agent::lane_in_use() const {
  if (!lane_ || !upload_ || upload_->owner() == 0) return {};
  return open_file(cat("/proc/self/fd/", lane_->fd()), O_RDONLY);
}

// Counting beats rather than time means that a daemon that was itself stopped does not blame its guests.
void Agent::beat(Millis timeout) {
  if (silent_beats_ > 1 && may_be_held_up_ && may_be_held_up_()) silent_beats_ = 1;
  if (silent_beats_ == kBeatsPerTimeout)
    return on_lost_(cat("its agent did not answer for ", format_duration(timeout)));
  if (silent_beats_++ == 0) {
    if (calls_.size() > 2 * kMaxCalls) return on_lost_("its agent leaves pings unanswered");
    call("ping", {}, {});
  }
  expect_heartbeat(timeout);
}

void Agent::close(const Error& error) {
  if (closed_) return;
  closed_ = error;
  channel_.reset();
  upload_.reset();
  lane_.reset();
  heartbeat_.cancel();
  waiting_transfers_.clear();
  while (!calls_.empty()) {
    const auto handler = calls_.extract(calls_.begin()).mapped().handler;
    if (handler->on_done) handler->on_done(error);
  }
}

}  // namespace sandpool::channel
