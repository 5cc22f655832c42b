#include "protocol/replies.h"

#include "core/units.h"

namespace sandpool::protocol {
namespace {

/// Whatever a message quotes, its frame must always fit.
constexpr size_t kLongestMessage = 16 * kKiB;

struct WireError {
  std::string code;
  std::string message;
  std::optional<std::string> errno_name;
  std::optional<bool> may_have_started;
  void fields(auto& v) {
    v.required("code", code);
    v.required("message", message);
    v.optional("errno", errno_name);
    v.optional("may_have_started", may_have_started);
  }
};

}  // namespace

Map request_frame(uint64_t id, std::string_view op, Map arguments) {
  arguments.emplace_back("id", id);
  arguments.emplace_back("op", op);
  return arguments;
}

Map result_frame(uint64_t id, Value result) {
  Map frame;
  frame.reserve(2);
  frame.emplace_back("id", id);
  frame.emplace_back("result", std::move(result));
  return frame;
}

Value error_value(const Error& error) {
  WireError wire{
      std::string(code_name(error.code)), error.message.substr(0, kLongestMessage), {}, error.may_have_started};
  if (!error.errno_name.empty()) wire.errno_name = error.errno_name;
  return to_map(std::move(wire));
}

Map error_frame(std::optional<uint64_t> id, const Error& error) {
  return {{"id", id ? Value(*id) : Value()}, {"error", error_value(error)}};
}

Map event_frame(uint64_t id, std::string_view event, std::string data) {
  Map frame;
  frame.reserve(3);
  frame.emplace_back("id", id);
  frame.emplace_back("event", event);
  frame.emplace_back("data", Bytes{std::move(data)});
  return frame;
}

Reply parse_reply(Map frame) {
  Reply reply;
  Value result;
  std::optional<WireError> error;
  FieldReader reader(frame);
  reader.optional("id", reply.id);
  reader.optional("event", reply.event);
  reader.optional("data", reply.data);
  reader.optional("bytes", reply.bytes);
  reader.optional("slot", reply.slot);
  reader.optional("result", result);
  reader.optional("error", error);
  if (error) {
    reply.outcome = Error{code_from_name(error->code), std::move(error->message), error->errno_name.value_or(""),
                          error->may_have_started};
  } else if (reply.event.empty() && result.is_nil()) {
    throw Failure(Code::bad_request, "a reply has no event, result or error");
  } else {
    reply.outcome = std::move(result);
  }
  return reply;
}

}  // namespace sandpool::protocol
