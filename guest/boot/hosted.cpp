// Start-up on a kernel that the back end provides. There are no devices: stdin is the channel, and stdout the lane.
#include <fcntl.h>
#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"
#include "guest/boot/boot.h"
#include "guest/boot/mounts.h"
#include "guest/files/files.h"
#include "protocol/guest.h"

namespace sandpool::guest {
namespace {

constexpr const char* kMovedIn = "SANDPOOL_MOVED_IN";
/// Each is a process on the host too.
constexpr uint64_t kMemoryPerHostedTask = 1 * kMiB;

uint64_t size_from(const char* variable) { return std::strtoull(environment(variable).c_str(), nullptr, 10); }

/// The agent starts from a file of the host's, which a snapshot could not hold.
[[noreturn]] void move_in() {
  mount_at("/proc", "proc", kPlainMount | MS_NOEXEC);
  const Fd copy(check(memfd_create("sandpool-agent", MFD_CLOEXEC), "cannot copy the agent"));
  write_all(copy.get(), read_text("/proc/self/exe"), "a copy of the agent");
  setenv(kMovedIn, "1", 1);
  std::array<char*, 2> argv{const_cast<char*>("/init"), nullptr};
  fexecve(copy.get(), argv.data(), environ);
  throw Failure(errno_error("cannot run a copy of the agent", errno));
}

/// The /dev that the agent is given would take files of any size.
void copy_devices(const std::string& target) {
  mount_at(target, "tmpfs", MS_NOSUID, "mode=755,size=1m");
  for (const std::string& name : sorted_names("/dev")) {
    const std::string from = "/dev/" + name;
    const std::string to = cat(target, "/", name);
    struct stat status {};
    check(lstat(from.c_str(), &status), "cannot copy", from);
    if (S_ISLNK(status.st_mode)) check(symlink(link_target(from).c_str(), to.c_str()), "cannot copy", from);
    if (S_ISCHR(status.st_mode)) check(mknod(to.c_str(), status.st_mode, status.st_rdev), "cannot copy", from);
  }
}

/// The kernel holds a process to its limit on tasks only if it lacks these rights. The agent keeps them for itself.
void limit_commands(uint64_t memory) {
  const rlimit tasks{memory / kMemoryPerHostedTask, memory / kMemoryPerHostedTask};
  check(setrlimit(RLIMIT_NPROC, &tasks), "cannot limit the number of tasks");
  for (const int right : {CAP_SYS_ADMIN, CAP_SYS_RESOURCE})
    check(prctl(PR_CAPBSET_DROP, right), "cannot drop a capability");
}

/// gVisor patches the pages of a program that make system calls. If an instruction then runs on from such a page into
/// one that is still in an EROFS image, gVisor 20240729 kills the program. So the files that make system calls for
/// nearly all programs are opened for writing, which copies them to the overlay's upper layer.
void copy_up_c_library() {
  for (const char* path : {"/lib/x86_64-linux-gnu/libc.so.6", "/lib64/libc.so.6", "/lib64/ld-linux-x86-64.so.2",
                           "/lib/ld-musl-x86_64.so.1"})
    const Fd opened(open(path, O_WRONLY | O_NONBLOCK | O_CLOEXEC));
}

Fd take_over(int standard) {
  Fd taken(check(fcntl(standard, F_DUPFD_CLOEXEC, 3), "cannot take over a standard stream"));
  check(dup2(open_file("/dev/null", O_RDWR).get(), standard), "cannot take over a standard stream");
  return taken;
}

}  // namespace

Platform find_surroundings() {
  const uint64_t memory = size_from(protocol::guest::kHostedMemory);
  return {.own_kernel = memory == 0, .memory = memory};
}

Devices boot_hosted() {
  if (environment(kMovedIn).empty()) move_in();
  umask(0);
  mount_at("/mnt", "tmpfs", 0, cat("mode=755,size=", size_from(protocol::guest::kHostedDisk)));
  mount_overlay("/mnt/root", "/", "/mnt");
  copy_devices("/mnt/root/dev");
  for (const char* folder : {"/dev/pts", "/proc", "/sys"})
    mount_at(cat("/mnt/root", folder), "", MS_BIND | MS_REC, "", folder);
  umask(022);
  const Fd scratch = open_file("/mnt", O_RDONLY | O_DIRECTORY);
  check(chroot("/mnt/root"), "cannot change root");
  check(chdir("/"), "cannot enter the new root");
  copy_up_c_library();
  mount_memory_folders(size_from(protocol::guest::kHostedMemory));
  mount_scratch_folders(scratch);
  mount_at("/sys/fs/cgroup", "cgroup", kPlainMount | MS_NOEXEC, "pids");
  limit_commands(size_from(protocol::guest::kHostedMemory));
  Devices devices{.port = take_over(STDIN_FILENO), .lane = take_over(STDOUT_FILENO)};
  set_nonblocking(devices.port.get());
  return devices;
}

}  // namespace sandpool::guest
