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
  const uint64_t bytes = co_await workspaces.put(request.owner(), arguments, pump.take_socket());
  co_return protocol::WorkspaceSize{bytes};
}

io::Task<protocol::WorkspaceSize> find_workspace(Request& request, protocol::OfWorkspace arguments,
                                                 Workspaces& workspaces) {
  const uint64_t bytes = co_await workspaces.find(request.owner(), arguments.workspace);
  co_return protocol::WorkspaceSize{bytes};
}

io::Task<protocol::LatestWorkspace> latest_workspace(Request& request, const protocol::OfWorkspace& arguments,
                                                     Workspaces& workspaces) {
  return workspaces.latest(request.owner(), arguments.workspace);
}

io::Task<protocol::HasWorkspace> has_workspace(Request& request, protocol::Source source,
                                               const templates::Registry& templates, store::AsyncStore& store) {
  const std::string name = source.checkpoint.value_or(source.template_name.value_or("default"));
  if (!source.checkpoint && templates.find(request.owner(), name)->kind != "promoted")
    co_return protocol::HasWorkspace{false};
  const std::string_view kind = source.checkpoint ? store::kCheckpoint : store::kTemplate;
  const auto entry = co_await store.open(store.find(request.owner(), kind, name));
  co_return protocol::HasWorkspace{entry.record.context.workspace.value_or(false)};
}

io::Task<protocol::Download> workspace_files(Request& request,
                                             const protocol::InSandbox<protocol::Delivery>& delivery) {
  protocol::guest::ListFiles asked;
  if (!delivery.stream) asked.limit = protocol::kLargestInlineFile;
  return download(request, "workspace_files", part_of(asked), delivery);
}

io::Task<protocol::Updated> update_workspace(Request& request, protocol::InSandbox<protocol::UpdateRequest> update,
                                             machine::DiskWatch& disk) {
  if (request.sandbox()->machine()->origin()->backend->has_own_kernel()) disk.require_room("nothing was updated");
  request.open_input(std::move(update.data.data), update.stream);
  return call_agent<protocol::Updated>(
      request,
      {.op = "update_workspace", .arguments = part_of<protocol::Update>(update), .input = Relay::Input::whole});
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

void add_workspace_ops(Router& router, const Config& config, Workspaces& workspaces,
                       const templates::Registry& templates, store::AsyncStore& store, machine::DiskWatch& disk) {
  router.add<"put_workspace">(put_workspace, config, workspaces);
  router.add<"find_workspace">(find_workspace, workspaces);
  router.add<"delete_workspace">(delete_workspace, workspaces);
  router.add<"latest_workspace">(latest_workspace, workspaces);
  router.add<"has_workspace">(has_workspace, templates, store);
  router.add<"workspace_files">(workspace_files);
  router.add<"update_workspace">(update_workspace, disk);
  router.add<"diff">(diff);
}

}  // namespace sandpool::server
