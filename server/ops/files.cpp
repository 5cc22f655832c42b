// The handlers of protocol/ops/files.h. The other ops there are forwarded to guest/files/.
#include "protocol/guest.h"
#include "server/ops/handlers.h"
#include "server/relay.h"

namespace sandpool::server {
namespace {

io::Task<protocol::Transferred> write_file(Request& request, protocol::InSandbox<protocol::WriteRequest> write,
                                           machine::DiskWatch& disk) {
  request.sandbox()->apply_defaults(write);
  if (!write.data && !write.stream)
    throw Failure(Code::bad_request, "field 'data' is required, unless `stream` is set");
  // It would succeed as far as the guest's cache, and then hold the guest up.
  if (request.sandbox()->machine()->origin()->backend->has_own_kernel()) disk.require_room("the file was not written");
  request.open_input(write.data ? std::move(write.data->data) : "", write.stream);
  return call_agent<protocol::Transferred>(
      request, {.op = "write_file", .arguments = part_of<protocol::NewFile>(write), .input = Relay::Input::whole});
}

io::Task<protocol::Download> read_file(Request& request, protocol::InSandbox<protocol::ReadRequest> arguments) {
  request.sandbox()->apply_defaults(arguments);
  const protocol::Delivery delivery = arguments;
  protocol::guest::Read read{std::move(arguments)};
  if (!delivery.stream) read.limit = protocol::kLargestInlineFile;
  return download(request, "read_file", part_of(read), delivery);
}

}  // namespace

void add_file_ops(Router& router, machine::DiskWatch& disk) {
  router.add<"write_file">(write_file, disk);
  router.add<"read_file">(read_file);
}

}  // namespace sandpool::server
