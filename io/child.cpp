#include "io/child.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"

namespace sandpool::io {
namespace {

constexpr size_t kKeptOutput = 4 * kKiB;
/// For another process's child. The first of a PID namespace ends only when somebody has waited for all the others.
constexpr Millis kLongestDying = std::chrono::seconds(30);

std::vector<char*> pointers_to(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

struct ChildSetup {
  const Invocation& invocation;
  std::vector<char*> argv;
  std::vector<char*> env;
  std::vector<int> fds;
  pid_t parent;
  const char* volatile failed_step = nullptr;
  volatile int error = 0;
};

/// Runs in the child on the parent's memory, so it may not allocate. Returns the step that failed.
const char* become(ChildSetup& plan) {
  const int death_signal = plan.invocation.outlives_parent ? 0 : plan.invocation.death_signal;
  if (prctl(PR_SET_PDEATHSIG, death_signal) < 0 || getppid() != plan.parent) return "tie to the daemon";
  if ((plan.invocation.own_session ? setsid() : setpgid(0, 0)) < 0) return "make a process group for";
  if (const int terminal = open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC);
      terminal >= 0 && ioctl(terminal, TIOCNOTTY) < 0)
    return "take the terminal from";
  if (chdir(plan.invocation.folder.c_str()) < 0) return "enter the folder of";
  const int count = static_cast<int>(plan.fds.size());
  for (int& fd : plan.fds) fd = fcntl(fd, F_DUPFD, count);  // first out of the way of the numbers they will take
  for (int i = 0; i < count; ++i) {
    if (dup2(plan.fds[i], i) < 0) return "pass descriptors to";
  }
  if (close_range(count, ~0U, 0) < 0) return "close descriptors for";
  struct sigaction standard {};
  for (int number = 1; number < NSIG; ++number) sigaction(number, &standard, nullptr);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  execve(plan.argv[0], plan.argv.data(), plan.env.data());
  return "run";
}

// posix_spawn cannot set a death signal, and fork would copy the daemon's page tables and stall its other threads.
[[gnu::noinline]] pid_t spawn(ChildSetup& plan) {
  const pid_t pid = vfork();
  if (pid != 0) return pid;
  plan.failed_step = become(plan);
  plan.error = errno;
  _exit(127);
}

}  // namespace

std::vector<std::string> inherited_environment() {
  std::vector<std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) variables.emplace_back(*entry);
  return variables;
}

Fd open_process(pid_t pid) { return Fd(static_cast<int>(syscall(SYS_pidfd_open, pid, 0))); }
bool has_ended(int process) {
  pollfd ended{process, POLLIN, 0};
  return poll(&ended, 1, 0) > 0;
}
bool signal_process(const Fd& process, int number) {
  return syscall(SYS_pidfd_send_signal, process.get(), number, nullptr, 0) == 0;
}

Child::Child(const Invocation& invocation) : death_signal_(invocation.death_signal) {
  const Fd null = open_file("/dev/null", O_RDWR);
  ChildSetup plan{invocation, pointers_to(invocation.argv), pointers_to(invocation.env), invocation.fds, getpid()};
  for (int& fd : plan.fds) fd = fd < 0 ? null.get() : fd;

  // A handler must not run in the child while it shares this memory.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pid_ = spawn(plan);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  check(pid_, "cannot start", invocation.argv.at(0));
  if (const char* step = plan.failed_step) {
    wait();
    throw Failure(errno_error(cat("cannot ", step, " ", invocation.argv.at(0)), plan.error));
  }
}

Child::Child(pid_t pid, std::function<int()> reap)
    : pid_(pid), death_signal_(SIGKILL), reap_(std::move(reap)), process_(open_process(pid)) {
  if (process_) return;
  const Error error = errno_error("cannot watch a process", errno);
  reap_();
  throw Failure(error);
}

Child::~Child() {
  signal(death_signal_);
  wait_for_other(static_cast<int>(kLongestDying.count()));
  wait();
}

void Child::signal(int number) const {
  if (!reaped_) process_ ? void(signal_process(process_, number)) : void(kill(pid_, number));
}

Fd Child::exit_fd() const {
  return Fd(check(process_ ? fcntl(process_.get(), F_DUPFD_CLOEXEC, 0) : open_process(pid_).release(),
                  "cannot open a pidfd"));
}

bool Child::ended() {
  if (process_) return has_ended(process_.get());
  reaped_ = reaped_ || waitpid(pid_, &status_, WNOHANG) != 0;
  return reaped_;
}

void Child::wait_for_other(int patience_ms) {
  if (!process_ || std::exchange(reaped_, true)) return;
  pollfd end{process_.get(), POLLIN, 0};
  TEMP_FAILURE_RETRY(poll(&end, 1, patience_ms));
  status_ = reap_();
}

int Child::wait() {
  wait_for_other(-1);
  while (!reaped_) reaped_ = waitpid(pid_, &status_, 0) >= 0 || errno != EINTR;
  if (status_ == kParentEnded) return 128 + SIGKILL;
  return WIFSIGNALED(status_) ? 128 + WTERMSIG(status_) : WEXITSTATUS(status_);
}

std::string Child::ending() const {
  if (status_ == kParentEnded) return "was killed, as its supervisor had ended";
  if (!WIFSIGNALED(status_)) return cat("exited with code ", WEXITSTATUS(status_));
  const char* name = sigabbrev_np(WTERMSIG(status_));
  return name != nullptr ? cat("was killed by SIG", name) : cat("was killed by signal ", WTERMSIG(status_));
}

std::string run_tool(Invocation invocation, const ToolOptions& options) {
  const std::string name = base_name(invocation.argv.at(0));
  const TimePoint deadline = Clock::now() + options.timeout;
  Pipe output = make_pipe();
  invocation.fds.at(1) = invocation.fds.at(2) = output.write.get();
  const auto child = options.start ? options.start(invocation) : std::make_unique<Child>(invocation);
  output.write.reset();

  std::string tail;
  std::string line;
  std::array<char, 4096> buffer{};
  while (true) {
    if (options.stop.stop_requested()) throw Failure(Code::cancelled, name + " was interrupted");
    if (Clock::now() > deadline) {
      throw Failure(Code::timeout,
                    cat(name, " did not finish in ", format_duration(options.timeout), ": ", trim(tail)));
    }
    pollfd readable{output.read.get(), POLLIN, 0};
    if (poll(&readable, 1, 100) <= 0) continue;
    const ssize_t got = read(output.read.get(), buffer.data(), buffer.size());
    if (got <= 0) break;
    tail.append(buffer.data(), got);
    tail.erase(0, tail.size() - std::min(tail.size(), kKeptOutput));
    for (const char letter : std::string_view(buffer.data(), got)) {
      if (letter != '\n' && line.size() < kKeptOutput) line += letter;
      if (letter == '\n' && options.on_line) options.on_line(std::exchange(line, {}));
    }
  }
  if (child->wait() != 0) throw Failure(Code::io_error, cat(name, " ", child->ending(), ": ", trim(tail)));
  return tail;
}

}  // namespace sandpool::io
