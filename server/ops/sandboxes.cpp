// Ops on the pool and on leases, which the daemon answers itself.
#include "core/text.h"
#include "server/connection.h"
#include "server/ops/commands.h"
#include "server/router.h"

namespace sandpool::server {
namespace {

using sandboxes::Lease;

using protocol::Map;

constexpr size_t kMostLabels = 32;
constexpr size_t kLongestLabel = 256;
constexpr size_t kLongestPath = 4096;

void validate_ttl(Millis ttl) {
  if (ttl == Millis(0))
    throw Failure(Code::bad_request, "field 'ttl_ms' is 0; give at least 1, or release the sandbox");
}

void validate(const protocol::LeaseTerms& terms, const Config& config) {
  if (terms.network) config.network.require_within(*terms.network);
  if (terms.read_only.value_or(false) && !terms.workspace)
    throw Failure(Code::bad_request, "field 'read_only' needs a 'workspace'");
  if (terms.checkpoint && terms.template_name)
    throw Failure(Code::bad_request, "fields 'template' and 'checkpoint' exclude each other; give one");
  if (terms.from_disk.value_or(false) && !terms.checkpoint)
    throw Failure(Code::bad_request, "field 'from_disk' needs a 'checkpoint'");
  if (terms.ttl) validate_ttl(*terms.ttl);
  validate_labels(terms.labels);
  if (terms.idempotency_key && (terms.idempotency_key->empty() || terms.idempotency_key->size() > kLongestLabel)) {
    throw Failure(Code::bad_request, cat("field 'idempotency_key' needs 1 to ", kLongestLabel, " bytes"));
  }
}

void refuse_if_draining(const Services& services) {
  if (!services.draining) return;
  throw Failure(Code::shutting_down,
                "this daemon is draining and hands out no sandboxes; use another, or `sandpool drain --undo`");
}

void note_acquire_time(const Request& request, const Lease& lease) {
  lease.timings->acquire.add(Clock::now() - request.arrived());
}

Map describe(const Lease& lease) { return protocol::to_map(protocol::Acquired{lease.id, lease.warm, lease.isolation}); }

/// Waits for a sandbox.
class Acquisition : public Operation {
 public:
  Acquisition(Request& request, Services& services) : request_(request), services_(services) {}

  void begin(protocol::Acquire terms, bool one_shot) {
    auto supply = terms.checkpoint ? services_.branching.supply(request_.owner(), terms) : sandboxes::Leases::Supply();
    if (terms.workspace) supply.furnish = services_.workspaces.furnisher(request_.owner(), terms);
    count_as_waiting(true);
    waiter_ = services_.leases.acquire(
        request_.owner(), request_.connection().id(), std::move(terms), one_shot,
        [this](Result<const Lease*> lease) {
          count_as_waiting(false);
          request_.attempt([&] {
            // A retry may be handed a sandbox that is on disk.
            if (lease.value()->slot != 0) note_acquire_time(request_, *lease.value());
            on_granted(*lease.value());
          });
        },
        supply);
  }

  void cancel() override { request_.fail({Code::cancelled, "the request was cancelled"}); }
  void close() override {
    count_as_waiting(false);
    services_.leases.cancel(waiter_);
  }

 protected:
  Request& request() const { return request_; }
  Services& services() const { return services_; }

  virtual void on_granted(const Lease& lease) { request_.reply(describe(lease)); }

 private:
  void count_as_waiting(bool waiting) {
    if (std::exchange(waiting_, waiting) != waiting) waiting ? ++services_.acquiring : --services_.acquiring;
  }

  Request& request_;
  Services& services_;
  bool waiting_ = false;
  pool::WaiterId waiter_ = 0;
};

/// Then runs one command in it, and releases it however the request ends.
class Run final : public Acquisition {
 public:
  Run(Request& request, Services& services, protocol::Exec exec)
      : Acquisition(request, services), exec_(std::move(exec)) {}

  void cancel() override { relay_ ? relay_->cancel() : Acquisition::cancel(); }

  void proceed() override {
    if (relay_) relay_->proceed();
  }

  void close() override {
    Acquisition::close();
    if (relay_) relay_->close();
    services().leases.end(sandbox_, "was released at the end of its run");
  }

 private:
  void on_granted(const Lease& lease) override {
    sandbox_ = lease.id;
    Relay::Plan plan = exec_plan(lease, std::move(exec_));
    plan.finish = [warm = lease.warm, isolation = lease.isolation, exec_result = plan.finish](protocol::Value status,
                                                                                              Relay::Collected output) {
      Map result = exec_result(std::move(status), std::move(output));
      result.emplace_back("warm", warm);
      result.emplace_back("isolation", isolation);
      return result;
    };
    relay_.emplace(request(), lease.agent, std::move(plan)).begin();
  }

  protocol::Exec exec_;
  std::string sandbox_;
  std::optional<Relay> relay_;
};

}  // namespace

void validate_labels(const protocol::StringMap& labels) {
  if (labels.size() > kMostLabels)
    throw Failure(Code::bad_request, cat("field 'labels' has at most ", kMostLabels, " entries"));
  for (const auto& [name, value] : labels) {
    if (name.size() > kLongestLabel || value.size() > kLongestLabel) {
      throw Failure(Code::bad_request, cat("label ", quote(name), " is too long; a name or a value has at most ",
                                           kLongestLabel, " bytes"));
    }
  }
}

void acquire(Request& request, Services& services) {
  auto terms = request.parse<protocol::Acquire>();
  validate(terms, services.config);
  validate_env(terms.env);
  if (terms.cwd.value_or("").size() > kLongestPath || terms.user.value_or("").size() > kLongestLabel) {
    throw Failure(Code::bad_request,
                  cat("field 'cwd' has at most ", kLongestPath, " bytes, and 'user' ", kLongestLabel));
  }
  refuse_if_draining(services);
  request.open_input({}, false);
  if (const Lease* lease = services.leases.acquire_now(request.owner(), request.connection().id(), terms)) {
    note_acquire_time(request, *lease);
    return request.reply(describe(*lease));
  }
  request.start<Acquisition>(services).begin(std::move(terms), false);
}

void run(Request& request, Services& services) {
  auto arguments = request.parse<protocol::Run>();
  const protocol::Acquire terms{static_cast<const protocol::LeaseTerms&>(arguments), {arguments.user}};
  validate(terms, services.config);
  accept_exec(request, arguments);
  refuse_if_draining(services);
  request.start<Run>(services, std::move(arguments)).begin(terms, true);
}

void release(Request& request, Services& services) {
  answer_with(request,
              services.parking.release(request.owner(), request.parse<protocol::InSandbox<protocol::Empty>>().sandbox));
}

void set_ttl(Request& request, Services& services) {
  const auto arguments = request.parse<protocol::InSandbox<protocol::SetTtl>>();
  validate_ttl(arguments.ttl);
  answer_with(request, services.parking.set_ttl(request.owner(), arguments.sandbox, arguments.ttl));
}

void set_labels(Request& request, Services& services) {
  auto arguments = request.parse<protocol::InSandbox<protocol::SetLabels>>();
  protocol::StringMap labels = services.leases.find(request.owner(), arguments.sandbox).terms.labels;
  for (const std::string& name : arguments.remove) labels.erase(name);
  arguments.labels.merge(labels);
  validate_labels(arguments.labels);
  answer_with(request, services.parking.set_labels(request.owner(), arguments.sandbox, std::move(arguments.labels)));
}

void set_network(Request& request, Services& services) {
  auto arguments = request.parse<protocol::InSandbox<protocol::SetNetwork>>();
  services.config.network.require_within(arguments.network);
  answer_with(request, services.parking.set_network(request.owner(), arguments.sandbox, std::move(arguments.network)));
}

}  // namespace sandpool::server
