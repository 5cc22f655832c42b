// The handlers of protocol/ops/workspaces.h.
#include "protocol/guest.h"
#include "server/ops/handlers.h"
#include "server/relay.h"
#include "server/socket_pumps.h"

namespace sandpool::server {
namespace {

using workspaces::Workspaces;

io::Task<protocol::WorkspaceSize> put_workspace(Request& request, protocol::PutWorkspace arguments,
                                                const Config& config, Workspaces& workspaces) {
  workspaces::require_workspace_fits(arguments.size, config.workspaces.size);
  request.open_input(std::move(arguments.data.data), arguments.stream);
  InputPump pump(request);
  const uint64_t bytes = co_await workspaces.put(request.owner(), arguments.workspace, pump.take_socket());
  co_return protocol::WorkspaceSize{bytes};
}

io::Task<protocol::WorkspaceSize> find_workspace(Request& request, protocol::OfWorkspace arguments,
                                                 Workspaces& workspaces) {
  const uint64_t bytes = co_await workspaces.find(request.owner(), arguments.workspace);
  co_return protocol::WorkspaceSize{bytes};
}

io::Task<> delete_workspace(Request& request, const protocol::OfWorkspace& arguments, Workspaces& workspaces) {
  return workspaces.remove(request.owner(), arguments.workspace);
}

io::Task<protocol::Download> diff(Request& request, const protocol::InSandbox<protocol::Diff>& arguments) {
  protocol::guest::Diff asked{arguments.ignored};
  if (!arguments.stream) asked.limit = protocol::kLargestInlineFile;
  return download(request, "diff", part_of(asked), arguments);
}

}  // namespace

void add_workspace_ops(Router& router, const Config& config, Workspaces& workspaces) {
  router.add<"put_workspace">(put_workspace, config, workspaces);
  router.add<"find_workspace">(find_workspace, workspaces);
  router.add<"delete_workspace">(delete_workspace, workspaces);
  router.add<"diff">(diff);
}

}  // namespace sandpool::server
