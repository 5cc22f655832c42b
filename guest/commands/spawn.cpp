#include "guest/commands/spawn.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"
#include "guest/commands/namespaces.h"

namespace sandpool::guest {
namespace {

constexpr std::string_view kDefaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Linux takes no longer argument.
constexpr size_t kLongestArgument = 128 * kKiB - 1;

/// All that the child needs, made beforehand: it runs on the agent's memory, and may not allocate.
struct ChildSetup {
  const User& user;
  const Streams& streams;
  int cgroup_entrance;
  bool on_terminal;
  const std::vector<pid_t>& taken;
  std::string cwd;
  bool cwd_is_default;
  bool searched;
  std::vector<std::string> candidates;
  std::vector<std::string> variables;
  std::vector<char*> argv;  // starts with a spare slot, for running a script through sh
  std::vector<char*> env;
  const char* volatile failed_step = nullptr;
  volatile int error = 0;
  volatile pid_t own_pid = 0;

  bool pid_is_taken() const { return std::ranges::count(taken, pid_t{own_pid}) > 0; }
};

constexpr const char* kEnterCwd = "cannot enter the working folder";

/// Returns the step that failed, or null.
const char* prepare(const ChildSetup& plan) {
  if (write(plan.cgroup_entrance, "0", 1) < 0) return "cannot join the command's cgroup";
  setsid();
  for (int fd = 0; fd < std::ssize(plan.streams) && plan.streams.at(fd) >= 0; ++fd) {
    const int from = plan.streams.at(fd);
    if ((from == fd ? fcntl(fd, F_SETFD, 0) : dup2(from, fd)) < 0) return "cannot connect the command's streams";
  }
  if (plan.on_terminal && ioctl(STDIN_FILENO, TIOCSCTTY, 0) < 0) return "cannot give the command its terminal";
  const User& user = plan.user;
  // The C library's wrappers would signal the agent's other threads.
  if ((user.uid != 0 || user.gid != 0) && (syscall(SYS_setgroups, user.groups.size(), user.groups.data()) < 0 ||
                                           syscall(SYS_setgid, user.gid) < 0 || syscall(SYS_setuid, user.uid) < 0)) {
    return "cannot become the user";
  }
  if (chdir(plan.cwd.c_str()) < 0 && (!plan.cwd_is_default || chdir("/") < 0)) return kEnterCwd;
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  return nullptr;
}

/// Returns the exit code if no candidate could be run.
int execute(ChildSetup& plan) {
  char* const name = plan.argv[1];
  int error = ENOENT;
  for (std::string& candidate : plan.candidates) {
    execve(candidate.c_str(), &plan.argv[1], plan.env.data());
    if (errno == ENOEXEC) {
      plan.argv[0] = const_cast<char*>("sh");
      plan.argv[1] = candidate.data();
      execve("/bin/sh", plan.argv.data(), plan.env.data());
      error = ENOEXEC;
      break;
    }
    if (errno != ENOENT && errno != ENOTDIR) error = errno;
  }
  const char* reason = error == ENOENT && plan.searched ? "command not found" : strerrordesc_np(error);
  const auto piece = [](const char* text) { return iovec{const_cast<char*>(text), strnlen(text, 1024)}; };
  const std::array<iovec, 4> message{piece(name), piece(": "), piece(reason), piece("\n")};
  std::ignore = writev(STDERR_FILENO, message.data(), message.size());
  return error == ENOENT ? 127 : 126;
}

int run_child(ChildSetup& plan) {
  plan.own_pid = getpid();
  if (plan.pid_is_taken()) return 0;
  plan.failed_step = prepare(plan);
  plan.error = errno;
  return plan.failed_step != nullptr ? 126 : execute(plan);
}

Fd file_with(std::string_view script) {
  Fd file(check(memfd_create("command", MFD_CLOEXEC), "cannot hold the command"));
  write_at(file, 0, script, "the command");
  return file;
}

}  // namespace

const char* usual_shell() { return access("/bin/bash", X_OK) == 0 ? "/bin/bash" : "/bin/sh"; }

protocol::Strings direct_argv(const protocol::Strings& argv) {
  return protocol::is_shell_argv(argv) ? protocol::Strings{usual_shell(), "-c", argv.back()} : argv;
}

protocol::StringMap environment_for(protocol::StringMap env, const User& user) {
  static const bool has_locale = access("/usr/lib/locale/C.utf8", F_OK) == 0;
  if (has_locale) env.try_emplace("LANG", "C.UTF-8");
  // pip puts an ordinary user's programs there.
  env.try_emplace("PATH",
                  user.uid == 0 ? cat(kDefaultPath) : cat(resolve_path(user.home, ".local/bin"), ":", kDefaultPath));
  env.try_emplace("HOME", user.home);
  env.try_emplace("USER", user.name);
  env.try_emplace("LOGNAME", user.name);
  return env;
}

Spawned spawn(const protocol::Command& command, const User& user, Streams streams, int cgroup_entrance,
              bool on_terminal, const std::vector<pid_t>& taken) {
  protocol::Strings argv = direct_argv(command.argv);
  Fd script;
  if (protocol::is_shell_argv(command.argv) && argv.back().size() > kLongestArgument) {
    script = file_with(std::exchange(argv.back(), R"sh(eval "$(command -p cat <&3)" 3<&-)sh"));
    streams.back() = script.get();
  }
  const std::string& name = argv.at(0);
  ChildSetup plan{user,
                  streams,
                  cgroup_entrance,
                  on_terminal,
                  taken,
                  resolve_path(user.home, command.cwd.value_or("")),
                  !command.cwd,
                  name.find('/') == std::string::npos};

  protocol::StringMap env = environment_for(command.env, user);
  for (const auto& [key, value] : env) plan.variables.push_back(cat(key, "=", value));
  for (std::string& variable : plan.variables) plan.env.push_back(variable.data());
  plan.env.push_back(nullptr);

  plan.argv.push_back(nullptr);
  for (std::string& argument : argv) plan.argv.push_back(argument.data());
  plan.argv.push_back(nullptr);

  if (!plan.searched) {
    plan.candidates.push_back(name);
  } else if (!name.empty()) {
    for (const std::string_view folder : split(env["PATH"], ':')) plan.candidates.push_back(resolve_path(folder, name));
  }

  pid_t pid = 0;
  while (pid == 0 || plan.pid_is_taken()) pid = start_child(user.uid, [&] { return run_child(plan); });
  if (const char* step = plan.failed_step) {
    throw Failure(errno_error(step == kEnterCwd ? cat(step, " ", quote(plan.cwd)) : step, plan.error));
  }
  return {pid, plan.own_pid};
}

}  // namespace sandpool::guest
