// `put_workspace`, `find_workspace`, `delete_workspace` and `diff`.
#include "protocol/workspaces.h"
#include "server/connection.h"
#include "server/ops/commands.h"
#include "server/transfer.h"

namespace sandpool::server {
namespace {

protocol::Map with_bytes(uint64_t bytes) { return {{"bytes", bytes}}; }

class Packing final : public Cancellable {
 public:
  using Cancellable::Cancellable;

  void begin(workspaces::Workspaces& workspaces, const std::string& name) {
    workspaces.put({request_.owner(), name, std::make_shared<Fd>(connect()), cancelled_})
        .then(lifetime_.guard([this](Result<uint64_t> bytes) {
          bytes.ok() ? request_.reply(with_bytes(bytes.value())) : request_.fail(bytes.error());
        }));
    proceed();
  }
};

}  // namespace

void put_workspace(Request& request, Services& services) {
  auto arguments = request.parse<protocol::PutWorkspace>();
  workspaces::require_workspace_fits(arguments.size, services.config.workspaces.size);
  request.open_input(std::move(arguments.data.data), arguments.stream);
  request.start<Packing>().begin(services.workspaces, arguments.workspace);
}

void find_workspace(Request& request, Services& services) {
  answer_with(request, services.workspaces.find(request.owner(), request.parse<protocol::OfWorkspace>().workspace),
              with_bytes);
}

void delete_workspace(Request& request, Services& services) {
  answer_with(request, services.workspaces.remove(request.owner(), request.parse<protocol::OfWorkspace>().workspace));
}

void diff(Request& request, Services& services) {
  const Parsed<protocol::Diff> parsed(request, services);
  protocol::guest::Diff asked{parsed.arguments.ignored};
  if (!parsed.arguments.stream) asked.limit = protocol::kLargestInlineFile;
  relay(request, parsed.lease, download_plan("diff", protocol::to_map(asked), parsed.arguments));
}

}  // namespace sandpool::server
