// The handlers of protocol/ops/secrets.h.
#include "server/checks.h"
#include "server/ops/handlers.h"

namespace sandpool::server {
namespace {

using network::Secrets;

io::Task<protocol::SecretInfo> add_secret(Request& request, protocol::AddSecret secret, Secrets& secrets) {
  if (secret.labels) validate_labels(*secret.labels);
  return secrets.add(request.owner(), std::move(secret));
}

protocol::SecretList list_secrets(Request& request, protocol::Empty /*arguments*/, const Secrets& secrets) {
  return secrets.list(request.owner());
}

io::Task<> delete_secret(Request& request, const protocol::OfSecret& arguments, Secrets& secrets) {
  return secrets.remove(request.owner(), arguments.secret);
}

}  // namespace

void add_secret_ops(Router& router, Secrets& secrets) {
  router.add<"add_secret">(add_secret, secrets);
  router.add<"list_secrets">(list_secrets, secrets);
  router.add<"delete_secret">(delete_secret, secrets);
}

}  // namespace sandpool::server
