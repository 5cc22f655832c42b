#include "guest/calls.h"

#include "core/text.h"
#include "protocol/replies.h"

namespace sandpool::guest {

using protocol::Map;

bool Call::can_emit() const { return !ended_ && credit_ > 0 && !id_.calls.port_.congested(); }

void Call::emit(std::string_view event, std::string data) {
  credit_ -= static_cast<int64_t>(data.size() + protocol::guest::kEventCost);
  id_.calls.port_.send(protocol::event_frame(id_.number, event, std::move(data)));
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
}

Calls::Calls(Fd device)
    : port_(std::move(device), {.on_frame = [this](Map frame) { dispatch(std::move(frame)); },
                                .on_new_epoch = [this] { forget_all(); },
                                .on_relief = [this] { offer_room(); }}) {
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

void Calls::dispatch(Map frame) {
  uint64_t id = 0;
  try {
    id = protocol::take(frame, "id").number();
    const protocol::Value op = protocol::take(frame, "op");
    const auto handler = handlers_.find(op.text());
    if (handler == handlers_.end())
      throw Failure(Code::unsupported, cat("this sandbox's agent has no op ", quote(op.text())));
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
  while (!open_.empty()) retire(open_.begin()->first);
}

}  // namespace sandpool::guest
