#include "io/host.h"

#include <fcntl.h>
#include <linux/io_uring.h>
#include <linux/kvm.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <thread>

#include "core/error.h"
#include "core/fd.h"
#include "core/text.h"
#include "core/units.h"
#include "io/process.h"

namespace sandpool::io {
namespace {

struct Reading {
  TimePoint time;
  uint64_t ticks = 0;
};

/// The tightest of several, since any one may be interrupted.
Reading read_both_clocks() {
  Reading best;
  uint64_t narrowest = UINT64_MAX;
  for (int i = 0; i < 16; ++i) {
    const uint64_t before = __builtin_ia32_rdtsc();
    const TimePoint time = Clock::now();
    const uint64_t width = __builtin_ia32_rdtsc() - before;
    if (width < narrowest) best = {time, before + width / 2};
    narrowest = std::min(narrowest, width);
  }
  return best;
}

std::string setting_at(const std::string& path) { return std::string(trim(text_or_nothing(path))); }

Advice advise_on_smt(const std::string& root) {
  if (setting_at(root + "/sys/devices/system/cpu/smt/active") != "1") return {"smt", true, "each core runs one thread"};
  return {"smt", false,
          "sandboxes can share a core, and so spy on each other by timing; if tenants distrust each other, add nosmt "
          "to the kernel's command line"};
}

Advice advise_on_ksm(const std::string& root) {
  if (setting_at(root + "/sys/kernel/mm/ksm/run") != "1") return {"ksm", true, "equal pages are not merged"};
  return {"ksm", false,
          "Linux merges equal pages, which can show one process what another holds; write 2 to /sys/kernel/mm/ksm/run, "
          "and disable ksmtuned"};
}

// KVM gives each new machine a thread and moves it between cgroups, which has been slow since Linux 6.0.
Advice advise_on_cgroup_moves(const std::string& root) {
  const auto mentions = [&](const char* file, const char* text) {
    return text_or_nothing(root + file).find(text) != std::string::npos;
  };
  if (mentions("/proc/self/mounts", "favordynmods")) return {"favordynmods", true, "on"};
  if (strverscmp(setting_at(root + "/proc/sys/kernel/osrelease").c_str(), "6.0") < 0 ||
      mentions("/sys/module/kvm/parameters/nx_huge_pages", "never"))
    return {"favordynmods", true, "off, and not needed on this host"};
  return {"favordynmods", false,
          cat("KVM may be slow to create each machine; ",
              mentions("/proc/self/mounts", " /sys/fs/cgroup cgroup2 ")
                  ? "add favordynmods to the mount options of /sys/fs/cgroup"
                  : "add cgroup_favordynmods=true to the kernel's command line")};
}

}  // namespace

bool has_hardware_virtualisation(std::string_view cpuinfo) {
  for (const std::string_view line : split(cpuinfo, '\n')) {
    if (!line.starts_with("flags")) continue;
    return std::ranges::any_of(split(line, ' '), [](std::string_view flag) { return flag == "vmx" || flag == "svm"; });
  }
  return false;
}

std::string kvm_problem() {
  // Some cloud machines have a /dev/kvm that is done in software. It opens, but it is no hardware boundary, and a
  // stock kernel does not boot on it.
  if (!has_hardware_virtualisation(cpu_identity())) {
    return "the processor offers neither VT-x nor AMD-V; enable it in the firmware, or use a host with nested "
           "virtualisation";
  }
  const Fd kvm(open("/dev/kvm", O_RDWR | O_CLOEXEC));
  if (!kvm && errno == ENOENT)
    return "there is no /dev/kvm; load kvm_intel or kvm_amd, or pass the device to this container";
  if (!kvm)
    return cat("cannot open /dev/kvm (", errno_text(errno), "); add this user to the group kvm and log in again");
  // This can be interrupted even with no signal handler, and that must not pass for a host without KVM.
  if (!Fd(TEMP_FAILURE_RETRY(ioctl(kvm.get(), KVM_CREATE_VM, 0)))) {
    return cat("KVM cannot create a machine (", errno_text(errno), "); stop any other hypervisor on this host");
  }
  return {};
}

std::string io_uring_problem() {
  io_uring_params parameters{};
  constexpr unsigned kEntries = 16384;  // as Asio asks for
  if (Fd(static_cast<int>(syscall(SYS_io_uring_setup, kEntries, &parameters)))) return {};
  if (errno == ENOMEM) return "there is no memory for an io_uring; raise the limit on locked memory (ulimit -l)";
  return cat("io_uring is not available (", errno_text(errno),
             "); set the sysctl kernel.io_uring_disabled to 0, or in a container allow the io_uring system calls in "
             "its seccomp profile");
}

std::string namespace_problem() {
  const long child = syscall(SYS_clone, CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | SIGCHLD, 0, 0, 0, 0);
  if (child == 0) syscall(SYS_exit, mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 ? 0 : errno);
  int error = errno;
  if (int status = 0; child > 0)
    error = TEMP_FAILURE_RETRY(waitpid(static_cast<pid_t>(child), &status, 0)) > 0 ? WEXITSTATUS(status) : 0;
  if (error == 0) return {};
  return cat("user namespaces are not available (", errno_text(error), "); ", namespace_remedy());
}

std::string namespace_remedy() {
  if (setting_at("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1") {
    return "AppArmor restricts them on this host, so install sandpool's profile, as the manual's page on operations "
           "says";
  }
  return "raise the sysctl user.max_user_namespaces, or allow user namespaces and mounts in this host's AppArmor or "
         "container profile";
}

std::string kernel_series() {
  utsname host{};
  uname(&host);
  char* rest = nullptr;
  const unsigned long major = std::strtoul(host.release, &rest, 10);
  return cat(major, ".", *rest == '.' ? std::strtoul(rest + 1, nullptr, 10) : 0);
}

std::string cpu_identity() {
  const std::string all = read_text("/proc/cpuinfo");
  std::string identity;
  for (const std::string_view line : split(std::string_view(all).substr(0, all.find("\n\n")), '\n')) {
    for (const char* key : {"vendor_id", "cpu family", "model", "stepping", "flags"}) {
      if (line.starts_with(key)) identity += cat(line, "\n");
    }
  }
  return identity;
}

uint64_t measure_tsc_khz() {
  const Reading first = read_both_clocks();
  std::this_thread::sleep_for(Millis(20));
  const Reading last = read_both_clocks();
  const std::chrono::duration<double, std::milli> passed = last.time - first.time;
  return static_cast<uint64_t>(static_cast<double>(last.ticks - first.ticks) / passed.count());
}

std::vector<Advice> host_advice(bool uses_kvm, const std::string& root) {
  std::vector<Advice> advice{advise_on_smt(root), advise_on_ksm(root)};
  if (uses_kvm) advice.push_back(advise_on_cgroup_moves(root));
  return advice;
}

}  // namespace sandpool::io
