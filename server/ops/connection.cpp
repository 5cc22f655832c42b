// The handlers of protocol/ops/connection.h.
#include "server/connection.h"
#include "core/text.h"
#include "server/ops/handlers.h"

namespace sandpool::server {
namespace {

protocol::Versions ping(Request& /*request*/, protocol::Empty /*arguments*/) {
  return {SANDPOOL_VERSION, protocol::kProtocolVersion};
}

void bind_tenant(Request& request, protocol::Empty /*arguments*/) {
  if (request.owner().tenant.empty()) throw Failure(Code::bad_request, "field 'tenant' is required");
  request.connection().bind(request.owner().tenant);
}

/// Null if it has ended, which is no error: a `cancel` or `credit` may cross its target's reply.
std::shared_ptr<Request> target_of(const Request& request, uint64_t id) {
  auto target = id != request.id() ? request.connection().find(id) : nullptr;
  if (target || request.connection().outcome(id)) return target;
  throw Failure(Code::not_found,
                cat("this connection has no request ", id, "; ", request.op(), " on the connection that sent it"));
}

protocol::Cancelled cancel(Request& request, protocol::Cancel arguments) {
  const auto target = target_of(request, arguments.request);
  if (target) target->cancel();
  return {target != nullptr};
}

void credit(Request& request, protocol::Credit arguments) {
  if (const auto target = target_of(request, arguments.request)) target->add_credit(arguments.bytes);
}

}  // namespace

void add_connection_ops(Router& router) {
  router.add<"ping">(ping);
  router.add<"bind_tenant">(bind_tenant);
  router.add<"cancel">(cancel);
  router.add<"credit">(credit);
}

}  // namespace sandpool::server
