#include "server/relay.h"

#include "core/logs/log.h"
#include "server/checks.h"
#include "server/connection.h"

namespace sandpool::server {
namespace {
/// Paths and the names of users and processes. Linux takes nothing longer.
constexpr size_t kLongestName = 4096;
/// So that streams on one connection take short turns.
constexpr size_t kLargestEvent = 256 * kKiB;

/// What a waiting piece counts against its connection. Those from the lane are bounded by its slots instead.
size_t cost_of(size_t size) { return size > protocol::guest::kMaxChunk ? 0 : size + protocol::guest::kEventCost; }
}  // namespace

Relay::Relay(Request& request, const sandboxes::Sandbox& sandbox, Call call)
    : Pump(request),
      agent_(sandbox.machine()->agent()),
      call_(std::move(call)),
      refusals_(sandbox.refusals()),
      refused_before_(refusals_ ? refusals_->count : 0),
      finished_(request.connection().loop()) {}

Relay::~Relay() {
  try {
    close();
  } catch (const std::exception& exception) {
    log::warning("cannot end a call to an agent", {{"error", exception.what()}});
  }
}

io::Task<> Relay::run() {
  for (auto& [field, value] : call_.arguments) {
    if (const std::string* text = value.text_if(); text != nullptr && text->size() > kLongestName && field != "code") {
      throw Failure(Code::too_large, cat("field '", field, "' has ", text->size(), " bytes and the limit is ",
                                         kLongestName, "; use a shorter one"));
    }
  }
  if (call_.input == Input::none) request_.open_input({}, false);
  id_ = agent_->call(
      call_.op, std::move(call_.arguments),
      {.on_done = [this](Result<protocol::Value> outcome) { request_.attempt([&] { on_done(std::move(outcome)); }); },
       .on_output = [this](std::string_view event,
                           std::string data) { request_.attempt([&] { on_output(event, std::move(data)); }); },
       .on_input_room = [this] { request_.attempt([this] { feed_input(); }); }});
  request_.mark_started();
  feed_input();
  return finished_.task();
}

// The agent ends the command, and its answer says whether that had finished anyway.
bool Relay::take_cancel() {
  if (std::exchange(cancelled_, true)) return true;
  // Its output is no longer wanted, and must not hold the answer up.
  if (outcome_) return undelivered_.empty();
  agent_->cancel(id_);
  return true;
}

void Relay::close() {
  if (std::exchange(closed_, true)) return;
  request_.connection().uncollect(std::exchange(charged_, 0));
  undelivered_.clear();
  agent_->abandon(id_);
}

void Relay::proceed() {
  feed_input();
  deliver_output();
  if (!outcome_ || request_.ended()) return;
  if (undelivered_.empty()) return outcome_->ok() ? finished_.set(kOk) : finished_.set(outcome_->error());
  if (cancelled_) finished_.set(Error{Code::cancelled, "the request was cancelled"});
}

void Relay::feed_input() {
  if (call_.input == Input::none || input_closed_ || outcome_ || cancelled_) return;
  while (!request_.input().empty()) {
    const size_t taken = agent_->write(id_, request_.input());
    if (taken == 0) return;
    request_.take_input(taken);
  }
  const bool cut_off = request_.awaits_input() && request_.connection().silent();
  if (cut_off && call_.input == Input::whole) {
    return request_.fail(
        {Code::bad_request,
         "the connection's input ended before the file did, so nothing was written; end the last `send` with `eof`"});
  }
  if (cut_off || request_.input_finished()) input_closed_ = agent_->end_input(id_);
}

bool Relay::charge(size_t bytes) {
  try {
    request_.connection().collect(bytes);
  } catch (const Failure& failure) {
    request_.fail(failure.error());
    return false;
  }
  charged_ += bytes;
  return true;
}

void Relay::on_done(Result<protocol::Value> outcome) {
  if (!undelivered_.empty() && outcome.ok() && !charge(protocol::footprint(outcome.value()))) return;
  outcome_ = std::move(outcome);
  proceed();
}

void Relay::on_output(std::string_view event, std::string data) {
  if (!charge(cost_of(data.size()))) return;
  undelivered_.push_back({std::string(event), std::move(data)});
  deliver_output();
}

// The guest gets credit only for what has been passed on, so at most its window waits here.
void Relay::deliver_output() {
  Connection& connection = request_.connection();
  std::optional<uint64_t>& window = call_.delivery.window;
  if (window) *window += std::min(request_.take_credit(), UINT64_MAX - *window);
  if (connection.silent()) window.reset();
  while (!undelivered_.empty() && window != 0 && connection.room_for_output(request_.id())) {
    Piece& piece = undelivered_.front();
    const size_t size = piece.data.size();

    if (piece.event == protocol::guest::kOutcomeEvent) {
      if (!charge(size)) return;
      call_.on_outcome(piece.data);
    } else if (call_.delivery.stream) {
      const size_t part = std::min({size - piece.sent, kLargestEvent, window.value_or(UINT64_MAX)});
      if (window) *window -= part;
      request_.emit(piece.event, part == size ? std::move(piece.data) : piece.data.substr(piece.sent, part));
      if ((piece.sent += part) < size) continue;
    } else {
      std::string& into = piece.event == "stderr" ? collected_.err : collected_.out;
      const size_t kept = std::min(size, call_.collect_limit - into.size());
      if (!charge(kept)) return;
      into.append(piece.data, 0, kept);
      collected_.truncated = collected_.truncated || kept < size;
    }
    charged_ -= cost_of(size);
    connection.uncollect(cost_of(size));
    agent_->consumed(id_, size);
    undelivered_.pop_front();
  }
}

void Relay::add_refusals(std::optional<protocol::Strings>& refused) const {
  if (!refused && !refusals_) return;
  network::RefusalLog all;
  for (const std::string& name : refused.value_or(protocol::Strings())) {
    if (!name.empty() && host_name(name) == name) all.add(name);
  }
  for (const std::string& target : refusals_ ? refusals_->since(refused_before_) : protocol::Strings()) all.add(target);
  refused = all.since(0);
}

protocol::Download Relay::download() {
  protocol::Download whole{result<protocol::Transferred>()};
  if (collected_.truncated) malformed("it sent more of a file than was asked for");
  if (!call_.delivery.stream) whole.data = {std::move(collected_.out)};
  return whole;
}

void Relay::malformed(std::string_view what) {
  throw Failure(Code::internal, cat("the sandbox's agent gave a malformed result; acquire another: ", what));
}

io::Task<protocol::Download> download(Request& request, std::string op, protocol::Map arguments,
                                      protocol::Delivery delivery) {
  validate_delivery(delivery);
  Relay relay(request, *request.sandbox(),
              {std::move(op), std::move(arguments), delivery, protocol::kLargestInlineFile});
  co_await relay.run();
  co_return relay.download();
}

}  // namespace sandpool::server
