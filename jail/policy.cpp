#include "jail/policy.h"

#include <elf.h>
#include <fcntl.h>
#include <linux/kvm.h>
#include <netinet/in.h>
#include <sched.h>
#include <seccomp.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "core/text.h"
#include "io/child.h"
#include "io/files.h"

namespace sandpool::jail {
namespace {

constexpr const char* kLibraryIndex = "/etc/ld.so.cache";
constexpr uint64_t kSocketType = UINT32_MAX & ~(SOCK_CLOEXEC | SOCK_NONBLOCK);

int number_of(std::string_view call) {
  const int number = seccomp_syscall_resolve_name(std::string(call).c_str());
  if (number < 0) throw Failure(Code::unsupported, cat("libseccomp does not know the call ", call, "; upgrade it"));
  return number;
}

/// Empty for a static program.
std::string loader_of(const std::string& program) {
  const Fd file = open_file(program, O_RDONLY);
  const auto read_into = [&](auto& record, uint64_t offset) {
    return read_at(file, offset, {reinterpret_cast<char*>(&record), sizeof record}, program);
  };
  Elf64_Ehdr header{};
  if (!read_into(header, 0).starts_with(ELFMAG)) {
    throw Failure(Code::unsupported, cat(quote(program),
                                         " is a script, which a jail cannot run; name the program that "
                                         "it starts, or set jail.enabled = false"));
  }
  for (size_t i = 0; i < header.e_phnum; ++i) {
    Elf64_Phdr segment{};
    read_into(segment, header.e_phoff + i * header.e_phentsize);
    std::array<char, PATH_MAX> path{};
    if (segment.p_type == PT_INTERP && !read_into(path, segment.p_offset).empty())
      return {path.begin(), std::ranges::find(path, '\0')};
  }
  return {};
}

std::vector<std::string> libraries_of(const std::string& program, const std::string& loader) {
  std::vector<std::string> paths;
  io::run_tool({.argv = {loader, "--list", program}}, {.on_line = [&](std::string_view line) {
                 const size_t start = line.find("=> /");
                 if (start != std::string_view::npos)
                   paths.emplace_back(line.substr(start + 3, line.rfind(" (") - start - 3));
               }});
  return paths;
}

}  // namespace

Policy::Policy() {
  allow_calls(
      "execve exit exit_group arch_prctl set_tid_address set_robust_list rseq brk mmap munmap mremap mprotect "
      "open openat access faccessat faccessat2 readlink readlinkat stat lstat fstat newfstatat statx getcwd "
      "read readv pread64 write writev lseek close poll ppoll futex getrandom "
      "rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall "
      "clock_gettime clock_getres gettimeofday time clock_nanosleep nanosleep "
      "getpid gettid getuid geteuid getgid getegid uname sysinfo getrlimit sched_getaffinity");
  allow_call("prlimit64", 2, {0}, UINT64_MAX);  // to read a limit
  allow_call("fcntl", 1, {F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL});
  allow_call("ioctl", 1, {TCGETS, TIOCGWINSZ, FIONBIO, FIOCLEX});
  allow_call("madvise", 2, {MADV_DONTNEED, MADV_FREE});
}

Policy& Policy::allow_program(const std::string& path) {
  program_ = std::filesystem::canonical(path);
  access_.executable.push_back(program_);
  const std::string loader = loader_of(program_);
  if (loader.empty()) return *this;
  access_.executable.push_back(loader);
  for (const std::string& library : libraries_of(program_, loader)) allow_reading(library);
  return ::access(kLibraryIndex, R_OK) == 0 ? allow_reading(kLibraryIndex) : *this;
}

Policy& Policy::allow_reading(const std::string& path) {
  if (std::ranges::count(access_.readable, path) + std::ranges::count(access_.executable, path) == 0)
    access_.readable.push_back(path);
  return *this;
}

Policy& Policy::allow_device(const std::string& path) {
  access_.devices.push_back(path);
  return *this;
}

Policy& Policy::allow_calls(std::string_view names) {
  for (const std::string_view name : split(names, ' ')) rules_.push_back({number_of(name)});
  return *this;
}

Policy& Policy::allow_call(std::string_view name, unsigned argument, std::initializer_list<uint64_t> values,
                           uint64_t mask) {
  for (const uint64_t value : values) rules_.push_back({number_of(name), {{argument, mask, value}}});
  return *this;
}

// clone3 keeps its flags where a filter cannot see them, and the C library falls back on clone.
Policy& Policy::allow_threads() {
  constexpr uint64_t kHarmless = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_SYSVSEM | CLONE_SETTLS |
                                 CLONE_PARENT_SETTID | CLONE_CHILD_CLEARTID | CLONE_DETACHED;
  allow_call("clone", 0, {CLONE_THREAD}, UINT32_MAX & ~kHarmless);
  allow_call("prctl", 0, {PR_SET_NAME, PR_GET_NAME, PR_SET_TIMERSLACK, PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP});
  return allow_calls(
      "seccomp sched_yield tkill tgkill rt_sigtimedwait rt_sigpending eventfd2 dup dup2 dup3 pipe2 "
      "epoll_create1 epoll_ctl epoll_wait epoll_pwait timerfd_create timerfd_settime");
}

// Space that is allocated with the size kept would escape the limit on a file's size.
Policy& Policy::allow_disk_images() {
  allow_call("fallocate", 1, {0, FALLOC_FL_ZERO_RANGE, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE});
  return allow_calls("pwrite64 preadv pwritev fsync fdatasync ftruncate fstatfs");
}

Policy& Policy::allow_zeroing_in_place() {
  zeroes_in_place_ = true;
  return *this;
}

Policy& Policy::allow_accepting() {
  return allow_calls("listen accept4 getsockname getpeername getsockopt recvfrom recvmsg sendto sendmsg shutdown");
}

Policy& Policy::allow_own_files() {
  access_.makes_files = true;
  // Only streams, as a datagram needs no connection.
  for (const char* call : {"socket", "socketpair"})
    rules_.push_back({number_of(call), {{0, UINT32_MAX, AF_UNIX}, {1, kSocketType, SOCK_STREAM}}});
  return allow_accepting().allow_calls("bind unlink unlinkat");
}

Policy& Policy::allow_kvm() {
  return allow_call("ioctl", 1, {KVMIO << _IOC_TYPESHIFT}, _IOC_TYPEMASK << _IOC_TYPESHIFT);
}

Policy& Policy::allow_processes() {
  access_.makes_processes = true;
  constexpr uint64_t kOfAFork = CSIGNAL | CLONE_VM | CLONE_VFORK | CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID;
  allow_threads().allow_call("clone", 0, {0}, UINT32_MAX & ~kOfAFork);
  rules_.push_back({number_of("socketpair"), {{0, UINT32_MAX, AF_UNIX}, {1, kSocketType, SOCK_STREAM}}});
  allow_call("prlimit64", 0, {0});  // its own
  allow_call("ioctl", 1, {FIONREAD});
  return allow_calls(
      "fork vfork wait4 waitid kill getppid getpgrp getpgid setpgid getsid setsid getgroups getresuid getresgid "
      "getpriority getrusage alarm setitimer pause rt_sigsuspend pipe select pselect6 close_range");
}

Policy& Policy::allow_clones() {
  access_.makes_clones = true;
  return *this;
}

Policy& Policy::allow_system_programs() {
  for (const char* folder : {"/usr", "/bin", "/sbin", "/lib", "/lib64"}) {
    if (::access(folder, F_OK) == 0) access_.executable.emplace_back(folder);
  }
  for (const char* device : {"/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"}) allow_device(device);
  // useradd and its kin do without the audit socket only if it is refused in this way.
  rules_.push_back({number_of("socket"), {{0, UINT32_MAX, AF_NETLINK}}, EAFNOSUPPORT});
  return allow_reading_any_of("/etc/alternatives");
}

Policy& Policy::allow_work_folder() {
  access_.works_in_folder = true;
  allow_call("fcntl", 1, {F_GETLK, F_SETLK, F_SETLKW, F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW});
  return allow_disk_images().allow_calls(
      "chdir fchdir getdents64 statfs umask creat mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 "
      "link linkat symlink symlinkat chmod fchmod fchmodat utime utimes utimensat "
      "flock msync sync_file_range fadvise64 copy_file_range sendfile");
}

Policy& Policy::allow_running_own_files() {
  access_.runs_own_files = true;
  return *this;
}

Policy& Policy::allow_network() {
  access_.uses_network = true;
  for (const uint64_t family : {AF_INET, AF_INET6}) {
    for (const auto& [type, protocol] : {std::pair<uint64_t, uint64_t>(SOCK_STREAM, IPPROTO_TCP),
                                         {SOCK_STREAM, 0},
                                         {SOCK_DGRAM, IPPROTO_UDP},
                                         {SOCK_DGRAM, 0}}) {
      rules_.push_back(
          {number_of("socket"), {{0, UINT32_MAX, family}, {1, kSocketType, type}, {2, UINT32_MAX, protocol}}});
    }
  }
  allow_call("ioctl", 1, {FIONREAD});
  allow_calls(
      "connect getsockname getpeername getsockopt setsockopt recvfrom recvmsg sendto sendmsg sendmmsg shutdown");
  return allow_reading_any_of(
      "/etc/resolv.conf /etc/hosts /etc/host.conf /etc/nsswitch.conf /etc/gai.conf /etc/services /etc/ssl/certs");
}

Policy& Policy::allow_reading_any_of(std::string_view paths) {
  for (const std::string_view path : split(paths, ' ')) {
    if (::access(std::string(path).c_str(), R_OK) == 0) allow_reading(std::string(path));
  }
  return *this;
}

std::string Policy::compile(uint64_t largest_file) const {
  const std::unique_ptr<void, void (*)(void*)> filter(seccomp_init(SCMP_ACT_ERRNO(ENOSYS)), seccomp_release);
  const auto require = [](int result) {
    if (result < 0) throw Failure(errno_error("cannot make a seccomp filter", -result));
  };
  require(filter ? seccomp_attr_set(filter.get(), SCMP_FLTATR_ACT_BADARCH, SCMP_ACT_KILL_PROCESS) : -ENOMEM);
  require(seccomp_attr_set(filter.get(), SCMP_FLTATR_CTL_OPTIMIZE, 2));  // a binary tree
  for (const Rule& rule : rules_) {
    std::vector<scmp_arg_cmp> tests;
    for (const Test& test : rule.tests) tests.push_back({test.argument, SCMP_CMP_MASKED_EQ, test.mask, test.value});
    const uint32_t action = rule.error != 0 ? SCMP_ACT_ERRNO(rule.error) : SCMP_ACT_ALLOW;
    require(seccomp_rule_add_array(filter.get(), action, rule.call, tests.size(), tests.data()));
  }
  if (zeroes_in_place_) {
    // A filter cannot add, so the offset and the length are each bounded.
    const std::array<scmp_arg_cmp, 3> tests{
        {{1, SCMP_CMP_MASKED_EQ, UINT32_MAX, FALLOC_FL_ZERO_RANGE | FALLOC_FL_KEEP_SIZE},
         {2, SCMP_CMP_LE, largest_file},
         {3, SCMP_CMP_LE, largest_file}}};
    require(seccomp_rule_add_array(filter.get(), SCMP_ACT_ALLOW, number_of("fallocate"), tests.size(), tests.data()));
  }
  const Fd program = io::memory_file("filter");
  require(seccomp_export_bpf(filter.get(), program.get()));
  return read_text(io::fd_path(program.get()));
}

}  // namespace sandpool::jail
