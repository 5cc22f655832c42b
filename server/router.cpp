#include "server/router.h"

#include "core/logs/log.h"
#include "server/relay.h"

namespace sandpool::server {
namespace {

template <class Arguments, class Result>
io::Task<Result> forward(Request& request, protocol::InSandbox<Arguments> arguments) {
  if constexpr (std::derived_from<Arguments, protocol::Actor>) request.sandbox()->apply_defaults(arguments);
  return call_agent<Result>(request, {request.op(), part_of<Arguments>(arguments)});
}

}  // namespace

Router::Router(io::Loop& loop, const sandboxes::Sandboxes& sandboxes) : sandboxes_(sandboxes), handlers_(loop) {
  auto add_route = [this]<class Row>(Row /*only its type*/) {
    Route& route = routes_[Row::kInfo.name] = {.op = Row::kInfo, .stats = {std::string(Row::kInfo.name)}};
    if constexpr (Row::kInfo.has(protocol::kForwarded)) {
      using Arguments = typename Row::Arguments;
      route.serve = [](Request& request) {
        return answer<typename Row::Result>(
            forward<typename Arguments::Own, typename Row::Result>(request, request.parse<Arguments>()));
      };
    }
  };
  protocol::AllOps::for_each(add_route);
}

void Router::require_complete() const {
  for (const auto& [name, route] : routes_) {
    if (route.serve || name == "send") continue;
    throw Failure(Code::internal,
                  cat("the op ", name, " has no handler; add one in server/ops/, or mark it kForwarded"));
  }
}

Route* Router::find(std::string_view op) {
  const auto found = routes_.find(op);
  return found != routes_.end() ? &found->second : nullptr;
}

void Router::admit(const Request& request) const {
  if (!routes_.contains(request.op())) {
    std::vector<std::string_view> names;
    for (const protocol::OpInfo& op : protocol::all_ops()) names.push_back(op.name);
    throw Failure(Code::bad_request, cat("unknown op ", quote(request.op()), "; ", suggest(request.op(), names)));
  }
  if (stopping_ && !request.route().op.has(protocol::kAlwaysTaken))
    throw Failure(Code::shutting_down, "the daemon is shutting down and takes no new work; try again once it is back");
}

void Router::dispatch(const std::shared_ptr<Request>& request) {
  // A `send` has no handler of its own: its connection has already put its data in its target's input.
  if (request->op() == "send") return request->attempt([&] { request->give_input(); });
  request->set_task(serve(request));
}

io::Task<> Router::serve(std::shared_ptr<Request> request) {
  const protocol::OpInfo op = request->route().op;
  sandboxes::Sandboxes::Handle sandbox;
  try {
    const auto inside = co_await handlers_.enter();
    require_allowed(*request);
    sandbox = find_sandbox(*request);
    if (sandbox && op.has(protocol::kInGuest)) {
      sandbox->note_use();
      if (!sandbox->takes_calls()) co_await handlers_.shield(sandbox->wake());
    }
    request->reply(co_await request->route().serve(*request));
  } catch (const Failure& failure) {
    // A guest can cause that code at will.
    if (failure.error().code == Code::internal && !op.has(protocol::kInGuest) && !op.has(protocol::kRunsCommand))
      log::error("a request failed unexpectedly", {{"op", op.name}, {"error", failure.what()}});
    // If its sandbox has ended, that is the cause, and the failure only a result of it.
    const bool has_ended = sandbox && sandbox->ending() && !op.has(protocol::kInGuest) && op.name != "release";
    request->fail(has_ended ? *sandbox->ending() : failure.error());
  } catch (const std::exception& exception) {
    request->fail_with(exception);
  }
}

void Router::require_allowed(Request& request) const {
  const protocol::OpInfo& op = request.route().op;
  if (op.has(protocol::kOperatorOnly) && !request.is_from_operator())
    throw Failure(Code::permission_denied,
                  cat("only root and the daemon's own user may use `", op.name, "`, and not as a tenant"));
  if (!op.has(protocol::kHandsOutSandbox) || !drained_) return;
  // A retry adds no sandbox, and if it were refused, its caller would get a second one elsewhere.
  const std::string* key = request.text_field("idempotency_key");
  if (key == nullptr || !sandboxes_.is_key_in_use(request.owner(), *key))
    throw Failure(Code::shutting_down,
                  "this daemon is draining and hands out no sandboxes; use another, or `sandpool drain --undo`");
}

sandboxes::Sandboxes::Handle Router::find_sandbox(Request& request) const {
  const std::string* id = request.sandbox_id();
  if (id == nullptr) return nullptr;
  sandboxes::Sandboxes::Handle sandbox = sandboxes_.lookup(request.owner(), *id);
  sandbox ? request.set_sandbox(sandbox) : request.set_sandbox(sandboxes_.why_missing(request.owner(), *id));
  return sandbox;
}

std::vector<protocol::OpStats> Router::stats() const {
  std::vector<protocol::OpStats> used;
  for (const auto& entry : routes_) {
    if (entry.second.stats.count > 0) used.push_back(entry.second.stats);
  }
  return used;
}

}  // namespace sandpool::server
