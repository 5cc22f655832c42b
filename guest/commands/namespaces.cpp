#include "guest/commands/namespaces.h"

#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <map>

#include "core/error.h"
#include "core/text.h"
#include "core/units.h"
#include "guest/boot/mounts.h"
#include "guest/proc.h"

namespace sandpool::guest {
namespace {

constexpr size_t kMostNamespaces = 32;
constexpr const char* kCannotStart = "cannot start a process";
constexpr int kBetweenLooksMs = 1000;

/// It carries the `Reaped` of each command that a starter has waited for. There is none before the first namespace.
Pipe& endings() {
  static Pipe pipe;
  return pipe;
}

// fork costs far more when emulated.
[[gnu::noinline]] pid_t start_here(const ChildBody& body) {
  const pid_t pid = vfork();
  if (pid == 0) _exit(body());
  return check(pid, kCannotStart);
}

/// Unlike the C library's functions, it leaves `errno` alone.
long bare_syscall(long number, long first, const void* second, long third, long fourth = 0) {
  asm volatile("mov %4, %%r10; syscall"
               : "+a"(number)
               : "D"(first), "S"(second), "d"(third), "r"(fourth)
               : "rcx", "r10", "r11", "memory");
  return number;
}

/// That gVisor cannot join a PID namespace, and lets no process with threads make one. So a process of its own, the
/// starter, makes it and stays outside to start commands there. It has the agent's memory and descriptors, and even the
/// `errno` of its main thread, so it uses the C library only while the agent waits for it.
class Namespace {
 public:
  Namespace() : done_(check(eventfd(0, EFD_CLOEXEC), kCannotStart)) {}
  Namespace(const Namespace&) = delete;
  Namespace& operator=(const Namespace&) = delete;

  ~Namespace() {
    if (!works()) return;
    if (reaper_ > 0) kill(reaper_, SIGKILL);
    if (kill(starter_, SIGKILL) == 0) waitpid(starter_, nullptr, 0);  // its stack is here
  }

  void set_up() {
    if (!endings().read) set_nonblocking((endings() = make_pipe()).read.get());
    // What the agent mounts later, such as a workspace, must appear there too.
    check(mount(nullptr, "/", nullptr, MS_SHARED | MS_REC, nullptr), "cannot share the mounts");
    starter_ = check(clone(serve, stack_.end(), CLONE_VM | CLONE_FILES | SIGCHLD, this), kCannotStart);
    run([this] {
      check(unshare(CLONE_NEWPID | CLONE_NEWNS), "cannot make a namespace");
      check(mount(nullptr, "/", nullptr, MS_SLAVE | MS_REC, nullptr), "cannot part the mounts");
      check(umount2("/proc", MNT_DETACH), "cannot unmount /proc");
      start_reaper();
      mount_boot_id();
    });
  }

  /// Root may have killed its processes.
  bool works() const {
    siginfo_t ended{};
    return starter_ > 0 && waitid(P_PID, starter_, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 && ended.si_pid == 0;
  }
  bool is_served_by(pid_t process) const { return process == starter_ || process == reaper_; }
  bool is_unused() const { return !works() || numbered_entries(cat("/proc/", starter_, "/root/proc")).size() <= 1; }

  pid_t start(const ChildBody& body) {
    pid_t pid = 0;
    run([&] { pid = start_here(body); });
    return pid;
  }

 private:
  // /proc shows the namespace of the process that mounts it.
  void start_reaper() {
    int error = 0;
    reaper_ = start_here([&] {
      const std::array<char*, 2> argv{const_cast<char*>(kReaperName), nullptr};
      if (mount("proc", "/proc", "proc", kPlainMount | MS_NOEXEC, nullptr) == 0)
        execve("/proc/self/exe", argv.data(), &argv[1]);
      return error = errno;
    });
    if (error != 0) throw Failure(errno_error("cannot start a namespace's first process", error));
  }

  void run(const std::function<void()>& work) {
    work_ = &work;
    kill(starter_, SIGCHLD);
    for (pollfd done{done_.get(), POLLIN, 0}; poll(&done, 1, kBetweenLooksMs) <= 0;) {
      if (!works()) throw Failure(errno_error(kCannotStart, ESRCH));
    }
    eventfd_t count = 0;
    eventfd_read(done_.get(), &count);
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  void do_work(const std::function<void()>& work) {
    try {
      work();
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
    const eventfd_t one = 1;
    bare_syscall(SYS_write, done_.get(), &one, sizeof one);
  }

  /// Returns false once the namespace has ended. What is left of its children then becomes the agent's.
  bool pass_on_endings() const {
    Reaped one;
    const auto usage = reinterpret_cast<long>(&one.usage);
    while ((one.process = static_cast<pid_t>(bare_syscall(SYS_wait4, -1, &one.status, WNOHANG, usage))) > 0) {
      if (one.process == reaper_) return false;
      bare_syscall(SYS_write, endings().write.get(), &one, sizeof one);
      bare_syscall(SYS_kill, 1, reinterpret_cast<void*>(SIGCHLD), 0);  // NOLINT(performance-no-int-to-ptr)
    }
    return true;
  }

  // It has the agent's mask, which blocks every signal.
  static int serve(void* self) {
    Namespace& own = *static_cast<Namespace*>(self);
    const uint64_t awaited = uint64_t{1} << (SIGCHLD - 1);
    while (own.pass_on_endings()) {
      bare_syscall(SYS_rt_sigtimedwait, reinterpret_cast<long>(&awaited), nullptr, 0, sizeof awaited);
      if (const auto* work = own.work_.exchange(nullptr)) own.do_work(*work);
    }
    return 0;
  }

  Fd done_;
  pid_t starter_ = 0;
  pid_t reaper_ = 0;
  std::atomic<const std::function<void()>*> work_ = nullptr;
  std::exception_ptr failure_;
  alignas(16) std::array<char, 64 * kKiB> stack_{};
};

std::map<uid_t, Namespace>& namespaces() {
  static std::map<uid_t, Namespace> all;
  return all;
}

Namespace& namespace_of(uid_t user) {
  auto& all = namespaces();
  if (all.contains(user) && all.at(user).works()) return all.at(user);
  all.erase(user);
  if (all.size() == kMostNamespaces &&
      std::erase_if(all, [](const auto& one) { return one.second.is_unused(); }) == 0) {
    throw Failure(Code::overloaded,
                  cat(kMostNamespaces, " users have processes in the sandbox; use one of those, or end theirs"));
  }
  try {
    all[user].set_up();
  } catch (const Failure&) {
    all.erase(user);
    throw;
  }
  return all.at(user);
}

}  // namespace

// It has the agent's mask, which blocks every signal.
void run_reaper() {
  prctl(PR_SET_NAME, kReaperName);
  for (int fd = 0; fd < 3; ++fd) close(fd);
  sigset_t child;
  sigemptyset(&child);
  sigaddset(&child, SIGCHLD);
  while (true) {
    if (waitpid(-1, nullptr, WNOHANG | __WALL) <= 0) sigwaitinfo(&child, nullptr);
  }
}

bool kernel_shows_variables() {
  static const bool shows = [] {
    struct stat status {};
    return stat("/proc/self/environ", &status) == 0 && (status.st_mode & S_IROTH) != 0;
  }();
  return shows;
}

bool serves_a_namespace(pid_t process) {
  return std::ranges::any_of(namespaces(),
                             [&](const auto& one) { return one.second.is_served_by(process) && one.second.works(); });
}

pid_t start_child(uid_t user, const ChildBody& body) {
  return user != 0 && kernel_shows_variables() ? namespace_of(user).start(body) : start_here(body);
}

Reaped reap_child() {
  Reaped one;
  if (!endings().read || read(endings().read.get(), &one, sizeof one) <= 0)
    one.process = wait4(-1, &one.status, WNOHANG, &one.usage);
  return one;
}

}  // namespace sandpool::guest
