#include "guest/boot/boot.h"

#include <fcntl.h>
#include <net/if.h>
#include <sys/io.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

// This needs <sys/socket.h> before it.
#include <linux/vm_sockets.h>

#include <thread>

#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"
#include "guest/boot/mapped_disk.h"
#include "guest/boot/mounts.h"
#include "guest/files/files.h"
#include "guest/kernel/modules.h"
#include "protocol/guest.h"

namespace sandpool::guest {
namespace {

constexpr auto kDeviceWait = std::chrono::seconds(20);
/// Programs are read here and there, and each page that is read in vain is private memory. Data is read in order.
constexpr size_t kRootReadAhead = 128 * kKiB;
constexpr size_t kScratchReadAhead = 2 * kMiB;

void load_modules() {
  for (const std::string& name : sorted_names("/modules")) {
    const std::string path = "/modules/" + name;
    const long result = syscall(SYS_finit_module, open_file(path, O_RDONLY).get(), "", 0);
    // ENODEV is a module for a CPU feature that this machine lacks; another one covers for it.
    if (result < 0 && errno != ENODEV && errno != EEXIST) check(result, "cannot load", path);
    unlink(path.c_str());  // the initramfs is memory
  }
}

/// The /dev path of the device in `folder` whose sysfs `attribute` is `wanted`.
std::string find_device(const std::string& folder, const char* attribute, std::string_view wanted) {
  for (const TimePoint deadline = Clock::now() + kDeviceWait; Clock::now() < deadline;) {
    for (const std::string& name : sorted_names(folder)) {
      const std::string path = cat(folder, "/", name, "/", attribute);
      if (access(path.c_str(), R_OK) == 0 && trim(read_text(path)) == wanted) return "/dev/" + name;
    }
    std::this_thread::sleep_for(Millis(5));
  }
  throw Failure(Code::not_found, cat("no device in ", folder, " has the ", attribute, " ", wanted));
}

/// Returns the top of the scratch disk.
Fd switch_root() {
  mount_at("/image", "erofs", MS_RDONLY, "", find_disk(protocol::guest::kRootSerial, kRootReadAhead));
  const std::string scratch = MappedDisk("scratch", find_disk(protocol::guest::kScratchSerial, 0), true).path();
  set_read_ahead(scratch, kScratchReadAhead);
  // Zeroing inode tables would fill every clone's sparse disk, to no purpose: holes read as zeros.
  mount_at("/scratch", "ext4", MS_NOATIME, "noinit_itable,no_prefetch_block_bitmaps,discard", scratch);
  // Without xino, files and folders would report different devices, and walks that stay on one would skip files.
  mount_overlay("/root", "/image", "/scratch", ",redirect_dir=on,xino=on");
  for (const char* folder : {"/dev", "/proc", "/sys"}) {
    mount_at(cat("/root", folder), "", MS_MOVE, "", folder);
  }
  Fd reserved = open_file("/scratch", O_RDONLY | O_DIRECTORY);
  check(chdir("/root"), "cannot enter the new root");
  check(mount(".", "/", nullptr, MS_MOVE, nullptr), "cannot move the new root");
  check(chroot("."), "cannot change root");
  return reserved;
}

void mount_the_rest() {
  mount_at("/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "mode=620,ptmxmode=666,gid=5");
  mount_memory_folders(memory_figure("MemTotal"));
  // Without favordynmods, moving each command into its cgroup would wait for an RCU grace period.
  mount_at("/sys/fs/cgroup", "cgroup2", kPlainMount | MS_NOEXEC, "favordynmods");
  check(symlink("/proc/self/fd", "/dev/fd"), "cannot link /dev/fd");
  int number = 0;
  for (const char* name : {"/dev/stdin", "/dev/stdout", "/dev/stderr"}) {
    check(symlink(cat("/proc/self/fd/", number++).c_str(), name), "cannot link", name);
  }
}

void raise_loopback() {
  const Fd handle(check(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), "cannot make a socket"));
  ifreq request{};
  std::string_view("lo").copy(request.ifr_name, 2);
  request.ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING;
  check(ioctl(handle.get(), SIOCSIFFLAGS, &request), "cannot bring up the loopback interface");
}

/// The kernel does not use the PIT, and leaves it ticking as it was at reset. That wakes the VMM 36 times a second.
void stop_interval_timer() {
  constexpr unsigned short kCounter = 0x40;
  constexpr unsigned short kControl = 0x43;
  constexpr unsigned char kCountOnce = 0x30;
  if (read_text("/proc/interrupts").find(" timer\n") != std::string::npos || ioperm(kCounter, 4, 1) < 0) return;
  outb(kCountOnce, kControl);
  outb(0, kCounter);
  outb(0, kCounter);
  ioperm(kCounter, 4, 0);
}

Fd listen_on_vsock() {
  Fd listener(check(socket(AF_VSOCK, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "cannot make a vsock socket"));
  const sockaddr_vm address{.svm_family = AF_VSOCK, .svm_port = protocol::guest::kVsockPort, .svm_cid = VMADDR_CID_ANY};
  check(bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), "cannot listen on vsock");
  check(listen(listener.get(), 8), "cannot listen on vsock");
  return listener;
}

Fd open_serial_port() {
  return open_file(find_device("/sys/class/virtio-ports", "name", protocol::guest::kPortName), O_RDWR | O_NONBLOCK);
}

void tune_kernel() {
  const rlimit descriptors{65536, 1048576};
  check(setrlimit(RLIMIT_NOFILE, &descriptors), "cannot raise the descriptor limit");
  // Each wake-up costs an idle sandbox host CPU.
  write_text("/proc/sys/vm/stat_interval", "60");
  write_text("/proc/sys/vm/compaction_proactiveness", "0");
}

}  // namespace

void set_read_ahead(const std::string& device, size_t bytes) {
  write_text(cat("/sys/block/", base_name(device), "/queue/read_ahead_kb"), cat(bytes / kKiB));
}

// Each request costs the same exits whatever its size, so requests may be as large as a slot of the lane.
std::string find_disk(std::string_view serial, size_t read_ahead) {
  const std::string named = environment(cat(protocol::guest::kDiskVariable, serial).c_str());
  std::string device = named.empty() ? find_device("/sys/block", "serial", serial) : "/dev/" + named;
  const std::string queue = cat("/sys/block/", base_name(device), "/queue/");
  write_text(queue + "max_sectors_kb", cat(protocol::guest::kLaneSlot / kKiB));
  set_read_ahead(device, read_ahead);
  write_text(queue + "scheduler", "none");  // the host schedules; neighbouring requests still merge
  return device;
}

uint64_t memory_figure(std::string_view name) {
  const std::string figures = read_text("/proc/meminfo");
  return std::stoull(figures.substr(figures.find(name) + name.size() + 1)) * kKiB;
}

Devices boot_machine() {
  umask(022);
  mount_at("/dev", "devtmpfs", MS_NOSUID);
  mount_at("/dev", "devtmpfs", MS_NOSUID | MS_REMOUNT, "size=1m");
  mount_at("/proc", "proc", kPlainMount | MS_NOEXEC);
  mount_at("/sys", "sysfs", kPlainMount | MS_NOEXEC);
  load_modules();
  const Fd spare_modules = open_file(kSpareModules, O_RDONLY | O_DIRECTORY);
  const Fd scratch = switch_root();
  mount_the_rest();
  mount_scratch_folders(scratch);
  offer_modules(spare_modules);
  if (has_container_engine()) mount_container_storage(scratch);
  raise_loopback();
  tune_kernel();
  stop_interval_timer();
  const bool vsock = !environment(protocol::guest::kVsockVariable).empty();
  return {vsock ? listen_on_vsock() : open_serial_port(), vsock,
          open_file(find_disk(protocol::guest::kLaneSerial, 0), O_RDWR | O_DIRECT),
          find_disk(protocol::guest::kWorkspaceSerial, kRootReadAhead)};
}

}  // namespace sandpool::guest
