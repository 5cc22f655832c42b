// Takes each request to its op's handler. The op's row in protocol/ops/ says what it checks and does on the way.
#pragma once

#include "protocol/ops.h"
#include "sandboxes/sandboxes.h"
#include "server/request.h"

namespace sandpool::server {

class Router {
 public:
  /// A forwarded op needs no `add`.
  Router(io::Loop& loop, const sandboxes::Sandboxes& sandboxes);

  /// The handler is called with the request, the op's arguments and then `parts`. It returns the op's result, or a task
  /// that gives it. For an `Empty` result it returns nothing.
  template <protocol::OpName Name, class Handler, class... Parts>
  void add(Handler handler, Parts&... parts) {
    using Row = protocol::OpNamed<Name>;
    find(Row::kInfo.name)->serve = [handler, &parts...](Request& request) {
      const auto call = [&] { return handler(request, request.parse<typename Row::Arguments>(), parts...); };
      if constexpr (std::is_void_v<decltype(call())>) {
        call();
        return answer<typename Row::Result>(protocol::Empty());
      } else {
        return answer<typename Row::Result>(call());
      }
    };
  }
  /// Throws if an op has no handler.
  void require_complete() const;

  /// Null if there is no such op.
  Route* find(std::string_view op);
  /// Throws if there is no such op, or the daemon is stopping and it is new work.
  void admit(const Request& request) const;
  /// Starts the request's handler, whose result or failure is its answer.
  void dispatch(const std::shared_ptr<Request>& request);

  /// Whether the operator wants no new sandboxes here.
  bool drained() const { return drained_; }
  void set_drained(bool drained) { drained_ = drained; }
  bool stopping() const { return stopping_; }
  void refuse_new_work() { stopping_ = true; }
  /// Cancels the handlers that are left, and waits for them.
  io::Task<> close() { return handlers_.close({Code::shutting_down, "the daemon is shutting down"}); }

  /// Of the ops that have been used.
  std::vector<protocol::OpStats> stats() const;

 private:
  // The types must be the row's own, or none of these fits.
  template <class Result>
  static io::Task<protocol::Map> answer(std::same_as<Result> auto result) {
    return io::Task<protocol::Map>::ready(protocol::to_map(std::move(result)));
  }
  template <class Result>
  static io::Task<protocol::Map> answer(const io::Task<Result>& task) {
    return task.done() ? answer<Result>(task.await_resume()) : answer_later(task);
  }
  template <class Result>
  static io::Task<protocol::Map> answer_later(io::Task<Result> task) {
    Result result = co_await task;
    co_return protocol::to_map(std::move(result));
  }
  template <std::same_as<protocol::Empty>>
  static io::Task<protocol::Map> answer(io::Task<> task) {
    co_await task;
    co_return protocol::Map();
  }

  io::Task<> serve(std::shared_ptr<Request> request);
  void require_allowed(Request& request) const;
  /// Null unless the request names one that its owner has.
  sandboxes::Sandboxes::Handle find_sandbox(Request& request) const;

  const sandboxes::Sandboxes& sandboxes_;
  std::map<std::string_view, Route> routes_;
  bool drained_ = false;
  bool stopping_ = false;
  io::Gate handlers_;
};

}  // namespace sandpool::server
