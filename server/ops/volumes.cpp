// The handlers of protocol/ops/volumes.h.
#include "server/ops/handlers.h"
#include "server/socket_pumps.h"

namespace sandpool::server {
namespace {

using workspaces::Volumes;

io::Task<protocol::VolumeInfo> create_volume(Request& request, protocol::CreateVolume arguments, Volumes& volumes,
                                             machine::DiskWatch& disk) {
  disk.require_room("the volume was not made");
  request.open_input(std::move(arguments.data.data), arguments.stream);
  InputPump pump(request);
  co_return co_await volumes.create(request.owner(), arguments.volume, arguments.size, pump.take_socket());
}

io::Task<protocol::VolumeList> list_volumes(Request& request, protocol::Empty /*arguments*/, Volumes& volumes) {
  return volumes.list(request.owner());
}

io::Task<> delete_volume(Request& request, const protocol::OfVolume& arguments, Volumes& volumes) {
  return volumes.remove(request.owner(), arguments.volume);
}

}  // namespace

void add_volume_ops(Router& router, Volumes& volumes, machine::DiskWatch& disk) {
  router.add<"create_volume">(create_volume, volumes, disk);
  router.add<"list_volumes">(list_volumes, volumes);
  router.add<"delete_volume">(delete_volume, volumes);
}

}  // namespace sandpool::server
