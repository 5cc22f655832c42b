// What the ops that go to an agent have in common, and the parts of `exec` that `acquire` and `run` share with it.
#pragma once

#include "server/relay.h"
#include "server/router.h"

namespace sandpool::server {

void validate(const protocol::Command& command);
void validate(const protocol::Delivery& delivery);
void validate_env(const protocol::StringMap& env);
/// Validates an `exec` or a `run`, and opens the request's input.
void accept_exec(Request& request, protocol::Exec& exec);
Relay::Plan exec_plan(const sandboxes::Lease& lease, protocol::Exec exec);
/// For an op whose result is a file's worth of bytes.
Relay::Plan download_plan(std::string op, protocol::Map arguments, const protocol::Delivery& delivery);

/// The fields of `message` that belong to its base `Part`.
template <class Part>
protocol::Map part_of(Part& message) {
  return protocol::to_map(std::move(message));
}

template <class Type>
protocol::Map rebuilt(protocol::Value result, const Relay::Collected& /*none*/) {
  return protocol::to_map(protocol::from_result<Type>(std::move(result)));
}

/// Parses a request, and fills in its lease's defaults.
template <class Arguments>
struct Parsed {
  Parsed(Request& request, Services& services)
      : arguments(request.parse<protocol::InSandbox<Arguments>>()),
        lease(services.leases.find(request.owner(), arguments.sandbox)) {
    if constexpr (std::derived_from<Arguments, protocol::PathOp>) lease.apply_defaults(arguments);
  }

  protocol::InSandbox<Arguments> arguments;
  const sandboxes::Lease& lease;
};

inline void relay(Request& request, const sandboxes::Lease& lease, Relay::Plan plan) {
  request.start<Relay>(lease.agent, std::move(plan)).begin();
}

/// An op with no streams.
template <class Arguments, class Type>
void forward(Request& request, Services& services) {
  Parsed<Arguments> parsed(request, services);
  relay(request, parsed.lease, {request.op(), part_of<Arguments>(parsed.arguments), rebuilt<Type>});
}

}  // namespace sandpool::server
