#include "server/request.h"

#include <unistd.h>

#include <algorithm>

#include "core/logs/log.h"
#include "core/text.h"
#include "server/connection.h"

namespace sandpool::server {
namespace {

constexpr uint64_t kMostCredit = uint64_t{1} << 48;

Error gap_in_input() {
  return {Code::dependency_failed,
          "a `send` or an unreadable frame was refused, which left a gap in this request's input; see that error, and "
          "start again"};
}

Error cancelled() { return {Code::cancelled, "the request was cancelled"}; }

}  // namespace

Pump::Pump(Request& request) : request_(request) {
  if (request.ended()) throw Failure(cancelled());
  request.pump_ = this;
}

Pump::~Pump() { request_.pump_ = nullptr; }

Request::Request(Connection& connection, uint64_t id, std::string op, Route* route, Owner owner,
                 protocol::Map arguments, size_t footprint)
    : connection_(connection),
      id_(id),
      op_(std::move(op)),
      route_(route),
      owner_(std::move(owner)),
      arguments_(std::move(arguments)),
      held_(footprint) {
  connection_.hold(held_);
  const bool routine = route != nullptr && route->op.has(protocol::kRoutine);
  if (audit::enabled()) audit_ = std::make_unique<AuditEntry>(connection_.id(), op_, routine, arguments_);
}

bool Request::is_from_operator() const { return (owner_.uid == 0 || owner_.uid == geteuid()) && owner_.tenant.empty(); }

const std::string* Request::text_field(std::string_view name) {
  const auto field = std::ranges::find(arguments_, name, &protocol::Map::value_type::first);
  return field != arguments_.end() ? field->second.text_if() : nullptr;
}

void Request::set_sandbox(Result<std::shared_ptr<sandboxes::Sandbox>> found) {
  if (found.ok() && *sandbox_id() != found.value()->id()) {
    std::ranges::find(arguments_, "sandbox", &protocol::Map::value_type::first)->second = found.value()->id();
    if (audit_) audit_->note(arguments_);
  }
  sandbox_ = std::move(found);
}

void Request::reply(protocol::Map result) {
  attempt([&] {
    const protocol::Map frame = protocol::result_frame(id_, std::move(result));
    end(true, &frame);
  });
}

void Request::fail_with(const std::exception& exception) {
  if (dynamic_cast<const Failure*>(&exception) == nullptr)
    log::error("a request failed unexpectedly", {{"op", op_}, {"error", exception.what()}});
  fail(to_error(exception));
}

void Request::fail(Error error) {
  const bool runs_command = route_ != nullptr && route_->op.has(protocol::kRunsCommand);
  error.may_have_started =
      runs_command ? std::optional(error.may_have_started.value_or(may_have_started_)) : std::nullopt;
  const protocol::Map frame = protocol::error_frame(id_, error);
  end(false, &frame);
}

void Request::abandon() { end(false, nullptr); }

void Request::end(bool succeeded, const protocol::Map* frame) {
  if (ended_) return;
  if (frame != nullptr) connection_.send(*frame);
  ended_ = true;
  if (audit_) audit_->finish(owner_, frame);
  if (route_ != nullptr) {
    ++route_->stats.count;
    route_->stats.failed += succeeded ? 0 : 1;
    route_->stats.sum_us += std::chrono::duration_cast<std::chrono::microseconds>(Clock::now() - arrived_).count();
  }
  if (pump_ != nullptr) pump_->close();
  cancel_task();
  for (const Chunk& chunk : std::exchange(input_, {})) {
    if (chunk.sender)
      chunk.sender->fail({Code::not_found, cat("request ", id_, " ended before it took this data; see its reply")});
  }
  release_frame(held_);
  connection_.on_ended(id_, succeeded);
  if (const auto target = target_.lock(); target && !succeeded) target->fail(gap_in_input());
}

void Request::emit(std::string_view event, std::string data) {
  connection_.send(protocol::event_frame(id_, event, std::move(data)));
}

void Request::set_task(const io::Task<>& task) {
  task_ = task;
  if (ended_) cancel_task();
}

void Request::cancel_task() const {
  if (task_ && !task_->done() && route_->op.has(protocol::kCancellable)) task_->cancel(cancelled());
}

void Request::cancel() {
  if (op_ == "send") return;  // taking its data back would leave a gap in the stream
  if (!task_) return fail(cancelled());
  attempt([this] {
    if (pump_ == nullptr || !pump_->take_cancel()) cancel_task();
  });
}

void Request::proceed() {
  if (pump_ != nullptr && !ended_) attempt([this] { pump_->proceed(); });
}

void Request::open_input(std::string first, bool more_follows) {
  if (std::exchange(input_opened_, true)) return;
  if (more_follows && input_lost_) throw Failure(gap_in_input());
  if (!more_follows && (input_ended_ || !input_.empty())) {
    throw Failure(Code::bad_request, "this request was sent more data; set `stdin_open`, or for a file `stream`");
  }
  input_ended_ = input_ended_ || !more_follows;
  if (!first.empty()) input_.push_front({std::move(first)});
}

void Request::add_input(Request& sender, std::string data, bool last) {
  if (input_ended_) {
    throw Failure(Code::bad_request,
                  cat("request ", id_,
                      " takes no more data; it needs `stdin_open`, or for a file `stream`, and no earlier `eof`"));
  }
  input_ended_ = last;
  sender.target_ = weak_from_this();
  input_.push_back({std::move(data), 0, sender.shared_from_this()});
}

void Request::give_input() {
  const auto target = target_.lock();
  given_ = true;
  const auto chunk = std::find_if(target->input_.rbegin(), target->input_.rend(),
                                  [&](const Chunk& one) { return one.sender.get() == this; });
  if (chunk->data.empty()) {
    target->input_.erase(std::next(chunk).base());
    reply({});
  }
  target->proceed();
}

void Request::lose_input() {
  if (input_ended_) return;
  input_lost_ = true;
  if (input_opened_) fail(gap_in_input());
}

std::string_view Request::input() const {
  if (input_.empty() || (input_.front().sender && !input_.front().sender->given_)) return {};
  return std::string_view(input_.front().data).substr(input_.front().taken);
}

void Request::take_input(size_t bytes) {
  input_.front().taken += bytes;
  if (!input().empty()) return;
  const Chunk chunk = std::move(input_.front());
  input_.pop_front();
  chunk.sender ? chunk.sender->reply({}) : release_frame(std::min(held_, chunk.data.size()));
}

void Request::add_credit(uint64_t bytes) {
  credit_ = std::min(credit_ + std::min(bytes, kMostCredit), kMostCredit);
  proceed();
}

void Request::release_frame(size_t bytes) {
  held_ -= bytes;
  connection_.let_go(bytes);
}

}  // namespace sandpool::server
