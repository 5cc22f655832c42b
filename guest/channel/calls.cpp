#include "guest/channel/calls.h"

#include <algorithm>

#include "core/text.h"
#include "guest/copies/hold.h"
#include "protocol/replies.h"

namespace sandpool::guest {

using protocol::Map;

namespace {
/// No more would be kept as background processes.
constexpr size_t kMostUndelivered = 64;
}  // namespace

bool Call::can_emit() const { return !ended_ && credit_ > 0 && !id_.calls.port_.congested(); }

bool Call::has_lane() const { return id_.calls.lane_.enabled(); }

// A call that has a piece in the lane waits for its slot. Any other goes without, so a slow reader holds up nobody.
std::span<char> Call::room(size_t waiting) {
  const Lane& lane = id_.calls.lane_;
  std::span<char> space = id_.calls.chunk_;
  if (!can_emit()) return {};
  if (waiting > space.size() && lane.enabled()) {
    if (lane.has_free_slot()) {
      space = lane.outgoing();
    } else if (lane.used_by(id_.number)) {
      return {};
    }
  }
  return space.first(std::min(waiting, space.size()));
}

void Call::emit(std::string_view event, std::string_view data) {
  Port& port = id_.calls.port_;
  if (data.size() <= protocol::guest::kMaxChunk) {
    credit_ -= static_cast<int64_t>(data.size() + protocol::guest::kEventCost);
    return port.send(protocol::event_frame(id_.number, event, std::string(data)));
  }
  try {
    const uint64_t slot = id_.calls.lane_.store(id_.number, data.size());
    port.send({{"id", id_.number}, {"event", event}, {"slot", slot}, {"bytes", data.size()}});
    port.write_now();  // the daemon empties this slot while the next is filled
  } catch (const Failure& failure) {
    fail(failure.error());
  }
}

void Call::resume_bulk_input() {
  if (!id_.calls.arrivals_.empty()) defer([&calls = id_.calls] { calls.take_arrivals(); });
}

void Call::grant_input(size_t bytes) {
  if (!ended_) id_.calls.port_.send({{"id", id_.number}, {"event", "credit"}, {"bytes", bytes}});
}

void Call::finish(Map result) { end(protocol::result_frame(id_.number, std::move(result))); }
void Call::fail(const Error& error) { end(protocol::error_frame(id_.number, error)); }

void Call::end(const Map& last_frame) {
  if (ended_) return;
  id_.calls.port_.send(last_frame);
  id_.calls.retire(id_.number);
  resume_bulk_input();
}

Calls::Calls(Devices devices)
    : port_(std::move(devices.port), devices.port_listens,
            {.on_frame = [this](Map frame) { receive(std::move(frame)); },
             .on_new_epoch = [this] { forget_all(); },
             .on_relief = [this] { offer_room(); }}),
      lane_(std::move(devices.lane)) {
  handlers_["lane"] = [this](uint64_t id, Map fields) {
    arrivals_.push_back({id, protocol::from_map<protocol::guest::LanePiece>(std::move(fields))});
    take_arrivals();
  };
  handlers_["lane_free"] = [this](uint64_t /*id*/, Map fields) {
    lane_.free(protocol::take(fields, "slot").number());
    offer_room();
  };
  handlers_["data"] = [this](uint64_t id, Map fields) {
    notify(id, [&](Call& call) { call.on_input(protocol::take(fields, "data").text()); });
  };
  handlers_["eof"] = [this](uint64_t id, const Map& /*fields*/) { notify(id, &Call::on_input_end); };
  handlers_["cancel"] = [this](uint64_t id, const Map& /*fields*/) { notify(id, &Call::on_cancel); };
  handlers_["credit"] = [this](uint64_t id, Map fields) {
    notify(id, [&](Call& call) {
      call.credit_ += static_cast<int64_t>(protocol::take(fields, "bytes").number());
      call.on_room();
    });
  };
}

void Calls::configure(const protocol::guest::Init& init) {
  port_.set_batching(init.batching);
  lane_.enable(init.lane);
}

// A command that started while the others are held would be in the snapshot, running. So all else waits, in its order.
void Calls::receive(Map frame) {
  while (!undelivered_.empty() && undelivered_.front().first <= port_.delivered()) undelivered_.pop_front();
  const auto is_for_snapshots = [this](const auto& field) {
    if (const auto call = field.first == "id" ? open_.find(field.second.number()) : open_.end(); call != open_.end())
      return call->second->goes_on_while_held();
    static constexpr std::array kOps{"init",         "set_clock", "ping",   "hold_processes",      "rolled_back",
                                     "rest",         "sync",      "unplug", "set_processes_aside", "set_volumes",
                                     "flush_volumes"};
    return field.first == "op" && (std::ranges::count(kOps, field.second.text()) > 0 || is_urgent(field.second.text()));
  };
  if (processes_are_held() && std::ranges::none_of(frame, is_for_snapshots))
    return postponed_.push_back(std::move(frame));
  dispatch(std::move(frame));
  for (; !postponed_.empty() && !processes_are_held(); postponed_.pop_front()) dispatch(std::move(postponed_.front()));
}

void Calls::dispatch(Map frame) {
  uint64_t id = 0;
  try {
    id = protocol::take(frame, "id").number();
    const protocol::Value op = protocol::take(frame, "op");
    const auto handler = handlers_.find(op.text());
    if (handler == handlers_.end())
      throw Failure(Code::unsupported, cat("this sandbox's agent has no op ", quote(op.text())));
    on_op(op.text());
    handler->second(id, std::move(frame));
  } catch (const std::exception& exception) {
    Error error = to_error(exception);
    error.may_have_started = false;
    port_.send(protocol::error_frame(id, error));
  }
}

void Calls::reply(uint64_t id, Map result) { port_.send(protocol::result_frame(id, std::move(result))); }

void Calls::keep(uint64_t id, std::unique_ptr<Call> call) {
  open_[id] = std::move(call);
  notify(id, &Call::on_start);
}

// Frames for a call that has ended are normal: they crossed its last frame.
void Calls::notify(uint64_t id, const std::function<void(Call&)>& event) {
  const auto found = open_.find(id);
  if (found == open_.end()) return;
  Call& call = *found->second;
  try {
    event(call);
  } catch (const std::exception& exception) {
    call.fail(to_error(exception));
  }
}

void Calls::retire(uint64_t id) {
  const std::shared_ptr<Call> call = std::move(open_.extract(id).mapped());
  call->ended_ = true;
  defer([call] {});  // it may be on the stack
  if (call->matters_until_delivered()) undelivered_.emplace_back(port_.sent(), call);
  if (undelivered_.size() > kMostUndelivered) undelivered_.pop_front();
}

void Calls::take_arrivals() {
  while (!arrivals_.empty()) {
    Arrival& next = arrivals_.front();
    notify(next.call, [&](Call& call) {
      std::string_view& rest = next.untaken ? *next.untaken : next.untaken.emplace(lane_.load(next.piece));
      for (size_t taken = 1; taken > 0 && !rest.empty(); rest.remove_prefix(taken)) taken = call.on_bulk_input(rest);
    });
    if (open_.contains(next.call) && next.untaken != "") return;
    arrivals_.pop_front();
    lane_.unload();
    port_.send({{"event", "lane_free"}});
    port_.write_now();
  }
}

// Each round starts after the call that filled the port last time, so that none starves.
void Calls::offer_room() {
  for (size_t left = open_.size(); left > 0 && !open_.empty() && !port_.congested(); --left) {
    const auto next = open_.upper_bound(last_offered_);
    last_offered_ = (next != open_.end() ? next : open_.begin())->first;
    notify(last_offered_, &Call::on_room);
  }
}

void Calls::forget_all() {
  arrivals_.clear();
  postponed_.clear();
  lane_.reset();
  for (const auto& ended : std::exchange(undelivered_, {})) ended.second->on_orphaned();
  while (!open_.empty()) {
    Call& call = *open_.begin()->second;
    retire(open_.begin()->first);
    call.on_orphaned();
  }
}

}  // namespace sandpool::guest
