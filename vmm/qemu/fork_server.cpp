#include "vmm/qemu/fork_server.h"

#include <fcntl.h>

#include "core/text.h"
#include "io/unix_socket.h"

namespace sandpool::vmm::qemu {

QemuForkServer::QemuForkServer(Inheritance inherited) : from_(std::move(inherited)) {
  from_.server->park(pid());
  descriptors_ = descriptors_of(pid());
  from_.server->prepare_to_fork(pid());
  scratch_ = open_untrusted(cat(from_.folder, "/", kScratchFile));
  workspace_ = open_untrusted(cat(from_.folder, "/", kWorkspaceFile));
}

std::string QemuForkServer::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

std::unique_ptr<Machine> QemuForkServer::restore(Runtime runtime, const std::string& folder,
                                                 Machine::Events events) const {
  return std::make_unique<QemuMachine>(
      runtime, folder, from_.setup, from_.origin,
      [self = shared_from_this()](const OwnedFolder& own) { return self->prepare(own); }, std::move(events),
      QemuMachine::Forked{});
}

ProcessMachine::Recipe QemuForkServer::prepare(const OwnedFolder& own) const {
  using Role = Descriptor::Role;
  ProcessMachine::Recipe recipe{.cell = from_.cell, .memory = from_.memory};
  std::map<Role, Fd> files;
  const std::string disk = own / kScratchFile;
  copy_sparse(reopen(scratch_), files[Role::scratch] = open_file(disk, O_RDWR | O_CREAT | O_EXCL), disk);
  files[Role::root] = reopen(from_.root);
  files[Role::workspace] = reopen(workspace_);
  files[Role::lane] = recipe.make_lane();
  files[Role::listener] = io::listen_at(own / kChannelSocket, 0600);
  std::tie(recipe.control, files[Role::control]) = io::socket_pair();
  std::tie(recipe.channel, files[Role::channel]) = io::socket_pair();
  for (int fd = 0; const Descriptor& one : descriptors_) {
    if (one.role != Role::unused && one.role != Role::console)
      recipe.files[fd] = files.contains(one.role) ? duplicate(files[one.role]) : make_like(one);
    ++fd;
  }
  recipe.start = [self = shared_from_this()](const io::Launch& launch, const jail::Cgroup& cgroup) {
    return self->fork(launch, cgroup);
  };
  return recipe;
}

ProcessMachine::Started QemuForkServer::fork(const io::Launch& launch, const jail::Cgroup& cgroup) const {
  try {
    auto [claim, child] = from_.server->fork(launch, kQmpFd, cgroup);
    return {std::move(claim), std::move(child)};
  } catch (const std::exception& exception) {
    const std::lock_guard lock(mutex_);
    throw Failure(Code::unavailable, failure_ = cat("the fork server gave no machine: ", exception.what()));
  }
}

}  // namespace sandpool::vmm::qemu
