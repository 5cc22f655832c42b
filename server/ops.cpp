#include "server/ops.h"

#include <algorithm>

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

void reserved(Request& request, Services& /*services*/) {
  throw Failure(Code::unsupported, cat("sandpool ", SANDPOOL_VERSION, " does not have the op ", request.op()));
}

struct Op {
  std::string_view name;
  void (*handler)(Request&, Services&);
  bool winds_down = false;
};

constexpr auto kOps = std::to_array<Op>({
    {"ping", ping, true},
    {"acquire", acquire},
    {"exec", exec},
    {"run", run},
    {"release", release, true},
    {"send", send, true},
    {"credit", credit, true},
    {"cancel", cancel, true},
    {"set_ttl", set_ttl, true},
    {"list", list, true},
    {"stats", stats, true},
    {"write_file", write_file},
    {"read_file", read_file},
    {"stat", stat_path},
    {"list_dir", list_dir},
    {"mkdir", make_dir},
    {"move", move_path},
    {"remove", remove_path},
    {"symlink", make_symlink},
    {"spawn", spawn},
    {"processes", processes},
    {"attach", attach},
    {"wait", wait_for_process},
    {"input", input, true},
    {"signal", signal_process, true},
    {"checkpoint", reserved},
    {"restore", reserved},
    {"fork", reserved},
    {"pause", reserved},
    {"resume", reserved},
    {"run_code", reserved},
});

const Op& find_op(const std::string& name) {
  if (const auto* op = std::ranges::find(kOps, name, &Op::name); op != kOps.end()) return *op;
  std::vector<std::string_view> names;
  for (const Op& op : kOps) {
    if (op.handler != reserved) names.push_back(op.name);
  }
  throw Failure(Code::bad_request, cat("unknown op ", quote(name), "; ", suggest(name, names)));
}

}  // namespace

bool is_new_work(const std::string& op) { return !find_op(op).winds_down; }

void queue_input(Request& request) {
  auto arguments = request.parse<protocol::Send>();
  const auto target = other_request(request, arguments.request);
  if (!target)
    throw Failure(Code::not_found,
                  cat("request ", arguments.request, " is not open on this connection; see its reply"));
  target->add_input(request, std::move(arguments.data.data), arguments.eof);
}

void dispatch(Request& request) {
  try {
    find_op(request.op()).handler(request, request.connection().services());
  } catch (const std::exception& exception) {
    request.fail(to_error(exception));
  }
}

}  // namespace sandpool::server
