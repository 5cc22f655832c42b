// The handlers of protocol/ops/sandboxes.h.
#include <algorithm>

#include "core/text.h"
#include "network/header_rules.h"
#include "server/checks.h"
#include "server/connection.h"
#include "server/ops/handlers.h"

namespace sandpool::server {
namespace {

using protocol::InSandbox;
using sandboxes::Sandboxes;

constexpr size_t kLongestPath = 4096;

protocol::Acquired hand_out(const Request& request, const sandboxes::Sandbox& sandbox) {
  // A retry may be handed a sandbox that is on disk.
  if (const auto timings = sandbox.timings()) timings->acquire.add(Clock::now() - request.arrived());
  return {sandbox.id(), sandbox.info().warm, sandbox.info().isolation};
}

io::Task<protocol::Acquired> hand_out_later(const Request& request, io::Task<Sandboxes::Handle> acquiring) {
  const Sandboxes::Handle sandbox = co_await acquiring;
  co_return hand_out(request, *sandbox);
}

io::Task<protocol::Acquired> acquire(Request& request, protocol::Acquire terms, const Config& config,
                                     Sandboxes& sandboxes) {
  accept_terms(terms, config.network);
  validate_env(terms.env);
  if (terms.cwd.value_or("").size() > kLongestPath || terms.user.value_or("").size() > kLongestLabel) {
    throw Failure(Code::bad_request,
                  cat("field 'cwd' has at most ", kLongestPath, " bytes, and 'user' ", kLongestLabel));
  }
  request.open_input({}, false);  // so that a `send` to it is refused
  Sandboxes::Caller caller{request.owner(), request.connection().id(), std::move(terms)};
  if (const Sandboxes::Handle warm = sandboxes.acquire_warm(caller))
    return io::Task<protocol::Acquired>::ready(hand_out(request, *warm));
  return hand_out_later(request, sandboxes.acquire(std::move(caller)));
}

io::Task<> release(Request& request, const InSandbox<protocol::Empty>& /*arguments*/) {
  try {
    return request.sandbox()->release();
  } catch (const Failure& failure) {
    if (failure.error().code != Code::sandbox_lost) throw;
    return io::Task<>::ready(kOk);  // it has crashed, so it is as its owner wants it
  }
}

void reclaim(Request& request, const InSandbox<protocol::Empty>& /*arguments*/, Sandboxes& sandboxes) {
  sandboxes.reclaim(request.sandbox(), request.connection().id());
}

io::Task<> set_ttl(Request& request, const InSandbox<protocol::SetTtl>& arguments, Sandboxes& sandboxes) {
  validate_ttl(arguments.ttl);
  return sandboxes.set_ttl(*request.sandbox(), arguments.ttl);
}

io::Task<> set_labels(Request& request, InSandbox<protocol::SetLabels> arguments) {
  return request.sandbox()->set_labels(changed_labels(request.sandbox()->info().terms.labels, std::move(arguments)));
}

io::Task<> set_network(Request& request, const InSandbox<protocol::SetNetwork>& arguments, const Config& config) {
  if (arguments.headers) network::validate_header_rules(*arguments.headers);
  return request.sandbox()->set_network(config.network.accept(arguments.network), arguments.headers);
}

protocol::SandboxInfo describe(const sandboxes::Sandbox& sandbox, TimePoint now, std::optional<Millis> to_reclaim) {
  const sandboxes::Sandbox::Info& info = sandbox.info();
  protocol::Actor actor;
  sandbox.apply_defaults(actor);
  machine::Machine* machine = sandbox.machine();
  const machine::Machine::Reading reading = machine != nullptr ? machine->reading() : machine::Machine::Reading();
  std::vector<protocol::VolumeMount> volumes;
  for (const MountedVolume& one : info.settings->volumes) volumes.push_back({one.volume, one.path, one.read_only});
  return {.sandbox = info.id,
          .name = info.terms.name,
          .template_name = info.settings->name,
          .state = sandbox.state() == sandboxes::State::running ? "running" : "paused",
          .on_disk = machine == nullptr,
          .checkpoint = unless_empty(info.parent),
          .isolation = info.isolation,
          .detached = info.terms.detached,
          .labels = info.terms.labels,
          .network = sandbox.rules(),
          .user = actor.user.value_or(""),
          .cwd = actor.cwd,
          .vcpus = unless_zero(info.size.vcpus),
          .memory = unless_zero(info.size.memory),
          .disk = unless_zero(info.size.disk),
          .age = elapsed(info.began, now),
          .ttl = elapsed(now, info.expires),
          .reclaim = to_reclaim,
          .cpu = std::chrono::duration_cast<Millis>(reading.usage.cpu),
          .cpu_percent = static_cast<uint64_t>(reading.cores * 100),
          .memory_bytes = reading.usage.memory,
          .host_pid = unless_zero(machine != nullptr ? machine->vmm().pid() : 0),
          .volumes = std::move(volumes),
          .secrets = sandbox.secrets(),
          .network_sent_bytes = sandbox.traffic().sent,
          .network_received_bytes = sandbox.traffic().received,
          .headers = info.terms.headers,
          .has_idempotency_key = info.terms.idempotency_key.has_value()};
}

protocol::SandboxList list(Request& request, const protocol::List& wanted, const Sandboxes& sandboxes) {
  const TimePoint now = Clock::now();
  protocol::SandboxList found;
  for (const Sandboxes::Handle& sandbox :
       wanted.sandbox ? std::vector{request.sandbox()} : sandboxes.list(request.owner())) {
    if (std::ranges::includes(sandbox->info().terms.labels, wanted.labels))
      found.sandboxes.push_back(describe(*sandbox, now, sandboxes.time_to_reclaim(*sandbox)));
  }
  return found;
}

}  // namespace

void add_sandbox_ops(Router& router, const Config& config, Sandboxes& sandboxes) {
  router.add<"acquire">(acquire, config, sandboxes);
  router.add<"release">(release);
  router.add<"reclaim">(reclaim, sandboxes);
  router.add<"set_ttl">(set_ttl, sandboxes);
  router.add<"set_labels">(set_labels);
  router.add<"set_network">(set_network, config);
  router.add<"list">(list, sandboxes);
}

}  // namespace sandpool::server
