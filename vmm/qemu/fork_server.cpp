#include "vmm/qemu/fork_server.h"

#include <fcntl.h>

#include "core/text.h"
#include "io/unix_socket.h"

namespace sandpool::vmm::qemu {

QemuForkServer::QemuForkServer(Inheritance inherited) : from_(std::move(inherited)) {
  from_.server->park(pid());
  descriptors_ = descriptors_of(pid());
  from_.server->prepare_to_fork(pid());
  scratch_ = io::open_untrusted(cat(from_.folder, "/", store::kScratchFile));
  workspace_ = io::open_untrusted(cat(from_.folder, "/", store::kWorkspaceFile));
}

std::string QemuForkServer::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

std::unique_ptr<Vmm> QemuForkServer::restore(Runtime runtime, const std::string& folder, Vmm::OnExit on_exit) const {
  return std::make_unique<QemuVmm>(
      runtime, folder, from_.setup, from_.devices,
      [self = shared_from_this()](const io::OwnedFolder& own) { return self->prepare(own); }, std::move(on_exit),
      QemuVmm::Forked{});
}

VmmProcess::ProcessSpec QemuForkServer::prepare(const io::OwnedFolder& own) const {
  using Role = Descriptor::Role;
  VmmProcess::ProcessSpec process{.confinement = from_.confinement, .memory = from_.memory, .from_fork_server = true};
  std::map<Role, Fd> files;
  const std::string disk = own / store::kScratchFile;
  io::copy_sparse(io::reopen(scratch_), files[Role::scratch] = open_file(disk, O_RDWR | O_CREAT | O_EXCL), disk);
  files[Role::root] = io::reopen(from_.root);
  files[Role::workspace] = io::reopen(workspace_);
  files[Role::lane] = process.make_lane();
  files[Role::listener] = io::listen_at(own / kChannelSocket, 0600);
  std::tie(process.control, files[Role::control]) = io::socket_pair();
  std::tie(process.channel, files[Role::channel]) = io::socket_pair();
  for (int fd = 0; const Descriptor& one : descriptors_) {
    if (one.role != Role::unused && one.role != Role::console)
      process.files[fd] = files.contains(one.role) ? io::duplicate(files[one.role]) : make_like(one);
    ++fd;
  }
  process.start = [self = shared_from_this()](const io::Invocation& invocation, const jail::Cgroup& cgroup) {
    return self->fork(invocation, cgroup);
  };
  return process;
}

VmmProcess::Started QemuForkServer::fork(const io::Invocation& invocation, const jail::Cgroup& cgroup) const {
  try {
    auto [family, child] = from_.server->fork(invocation, kQmpFd, cgroup);
    return {family, std::move(child), family->first_pid()};
  } catch (const std::exception& exception) {
    const std::lock_guard lock(mutex_);
    throw Failure(Code::unavailable, failure_ = cat("the fork server gave no machine: ", exception.what()));
  }
}

}  // namespace sandpool::vmm::qemu
