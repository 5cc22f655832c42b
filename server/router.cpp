#include "server/router.h"

#include <unistd.h>

#include <algorithm>

#include "core/logs/log.h"
#include "core/text.h"
#include "server/connection.h"

namespace sandpool::server {
namespace {

void ping(Request& request, Services& /*services*/) {
  request.parse<protocol::Empty>();
  request.reply({{"version", SANDPOOL_VERSION}, {"protocol", protocol::kProtocolVersion}});
}

std::shared_ptr<Request> other_request(const Request& request, uint64_t id) {
  return id == request.id() ? nullptr : request.connection().find(id);
}

// A `cancel` or `credit` may cross its target's reply, so a target that has ended is no error.
void cancel(Request& request, Services& /*services*/) {
  const uint64_t id = request.parse<protocol::Cancel>().request;
  const auto target = other_request(request, id);
  if (!target && !request.connection().outcome(id)) {
    throw Failure(Code::not_found,
                  cat("this connection has no request ", id, "; cancel on the connection that sent it"));
  }
  if (target) target->cancel();
  request.reply({{"cancelled", target != nullptr}});
}

void credit(Request& request, Services& /*services*/) {
  const auto arguments = request.parse<protocol::Credit>();
  const auto target = other_request(request, arguments.request);
  if (!target && !request.connection().outcome(arguments.request)) {
    throw Failure(Code::not_found, cat("this connection has no request ", arguments.request));
  }
  if (target) target->add_credit(arguments.bytes);
  request.reply({});
}

void send(Request& request, Services& /*services*/) { request.give_input(); }

void bind_tenant(Request& request, Services& /*services*/) {
  request.parse<protocol::Empty>();
  if (request.owner().tenant.empty()) throw Failure(Code::bad_request, "field 'tenant' is required");
  request.connection().bind(request.owner().tenant);
  request.reply({});
}

void drain(Request& request, Services& services) {
  const bool undo = request.parse<protocol::Drain>().undo;
  if (!is_operator(request.owner()))
    throw Failure(Code::permission_denied, "only root and the daemon's own user may drain it, and not as a tenant");
  if (std::exchange(services.draining, !undo) == undo) log::info(undo ? "no longer draining" : "draining");
  request.reply({{"sandboxes", services.leases.count() + services.acquiring}});
}

struct Op {
  enum Trait { winds_down = 1, in_guest = 2 };

  std::string_view name;
  void (*handler)(Request&, Services&);
  int traits = 0;
};

constexpr auto kOps = std::to_array<Op>({
    {"ping", ping, Op::winds_down},
    {"acquire", acquire},
    {"exec", exec, Op::in_guest},
    {"run", run},
    {"release", release, Op::winds_down},
    {"send", send, Op::winds_down},
    {"credit", credit, Op::winds_down},
    {"cancel", cancel, Op::winds_down},
    {"set_ttl", set_ttl, Op::winds_down},
    {"set_labels", set_labels, Op::winds_down},
    {"set_network", set_network},
    {"list", list, Op::winds_down},
    {"stats", stats, Op::winds_down},
    {"bind_tenant", bind_tenant, Op::winds_down},
    {"drain", drain, Op::winds_down},
    {"write_file", write_file, Op::in_guest},
    {"read_file", read_file, Op::in_guest},
    {"stat", stat_path, Op::in_guest},
    {"list_dir", list_dir, Op::in_guest},
    {"mkdir", make_dir, Op::in_guest},
    {"move", move_path, Op::in_guest},
    {"remove", remove_path, Op::in_guest},
    {"symlink", make_symlink, Op::in_guest},
    {"spawn", spawn, Op::in_guest},
    {"processes", processes, Op::in_guest},
    {"attach", attach, Op::in_guest},
    {"wait", wait_for_process, Op::in_guest},
    {"input", input, Op::in_guest | Op::winds_down},
    {"signal", signal_process, Op::in_guest | Op::winds_down},
    {"checkpoint", checkpoint},
    {"restore", restore},
    {"fork", fork_sandbox},
    {"pause", pause_sandbox},
    {"resume", resume_sandbox},
    {"list_checkpoints", list_checkpoints, Op::winds_down},
    {"delete_checkpoint", delete_checkpoint},
    {"export_checkpoint", export_checkpoint},
    {"import_checkpoint", import_checkpoint},
    {"promote", promote},
    {"build_template", build_template},
    {"delete_template", delete_template},
    {"put_workspace", put_workspace},
    {"find_workspace", find_workspace},
    {"delete_workspace", delete_workspace},
    {"diff", diff, Op::in_guest},
    {"terminal", open_terminal, Op::in_guest},
    {"resize", resize_terminal, Op::in_guest | Op::winds_down},
    {"connect", connect_port, Op::in_guest},
    {"watch", start_watch, Op::in_guest},
    {"changes", ask_changes, Op::in_guest},
    {"unwatch", end_watch, Op::in_guest | Op::winds_down},
    {"run_code", run_code, Op::in_guest},
});

const Op& find_op(const std::string& name) {
  if (const auto* op = std::ranges::find(kOps, name, &Op::name); op != kOps.end()) return *op;
  std::vector<std::string_view> names;
  names.reserve(kOps.size());
  for (const Op& op : kOps) names.push_back(op.name);
  throw Failure(Code::bad_request, cat("unknown op ", quote(name), "; ", suggest(name, names)));
}

void handle(Request& request, const Op& op) {
  request.attempt([&] { op.handler(request, request.connection().services()); });
}

class Unstoppable final : public Operation {
 public:
  explicit Unstoppable(Request& /*request*/) {}
  void cancel() override {}
  void close() override {}
};

}  // namespace

void validate_tenant(const std::string& tenant) {
  if (tenant.empty() || tenant.size() > kLongestTenant)
    throw Failure(Code::bad_request, cat("a tenant has 1 to ", kLongestTenant, " bytes; leave it out to act for none"));
}

bool is_operator(const Owner& owner) { return (owner.uid == 0 || owner.uid == geteuid()) && owner.tenant.empty(); }

bool is_new_work(const std::string& op) { return (find_op(op).traits & Op::winds_down) == 0; }

void queue_input(Request& request) {
  auto arguments = request.parse<protocol::Send>();
  const auto target = other_request(request, arguments.request);
  if (!target)
    throw Failure(Code::not_found,
                  cat("request ", arguments.request, " is not open on this connection; see its reply"));
  target->add_input(request, std::move(arguments.data.data), arguments.eof);
}

void dispatch(Request& request) {
  const Op& op = find_op(request.op());
  Services& services = request.connection().services();
  sandboxes::Lease* lease = services.leases.lookup(request.owner(), request.sandbox());
  if (lease == nullptr || (op.traits & Op::in_guest) == 0) return handle(request, op);
  lease->last_used = Clock::now();
  if (lease->takes_calls()) return handle(request, op);
  services.parking.wake(request.owner(), lease->id).then([&op, weak = request.weak_from_this()](const Status& woken) {
    const auto request = weak.lock();
    if (request && !request->ended()) woken.ok() ? handle(*request, op) : request->fail(woken.error());
  });
}

std::function<void(const std::function<protocol::Map()>&)> answer_later(Request& request) {
  request.start<Unstoppable>();
  Services& services = request.connection().services();
  const bool had_lease = services.leases.lookup(request.owner(), request.sandbox()) != nullptr;
  return [&services, had_lease, weak = request.weak_from_this()](const std::function<protocol::Map()>& make) {
    Result<protocol::Map> result = protocol::Map();
    try {
      result = make();  // even if nobody waits for it, as it may have to undo something then
    } catch (const std::exception& exception) {
      result = to_error(exception);
    }
    const auto request = weak.lock();
    if (!request || request->ended()) return;
    request->attempt([&] {
      // If its sandbox has ended, that is the cause, and the error only a result of it.
      if (!result.ok() && had_lease) services.leases.find(request->owner(), request->sandbox());
      request->reply(std::move(result.value()));
    });
  };
}

}  // namespace sandpool::server
