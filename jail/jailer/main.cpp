// sandpool-jail: confines a process, step by step, and then runs a program in it. Any step that fails ends it.
//
// It is a program of its own because the daemon has threads, and cannot take these steps in a copy of itself.
#include <fcntl.h>
#include <grp.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/sched.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>

#include "core/text.h"
#include "jail/jailer/steps.h"
#include "protocol/codec.h"

namespace sandpool::jail {
namespace {

constexpr uint64_t kNamespaces =
    CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWNET | CLONE_NEWCGROUP;
constexpr uid_t kNobody = 65534;
constexpr rlim_t kMostDescriptors = 2048;

/// Returns whether this is the new process.
bool split_off(const Spec& spec, pid_t* id) {
  const uint64_t exit_signal = spec.access.makes_processes ? SIGCHLD : 0;
  uint64_t flags = (spec.access.makes_processes ? 0 : CLONE_PARENT) | CLONE_PARENT_SETTID;
  // Root makes the user namespace last, so that it does not own the others.
  if (spec.namespaces) flags |= kNamespaces | (spec.first_uid == 0 ? CLONE_NEWUSER : 0);
  if (spec.access.makes_clones) flags &= ~uint64_t{CLONE_NEWPID | CLONE_NEWUSER};  // which it has already
  if (spec.access.uses_network) flags &= ~uint64_t{CLONE_NEWNET};
  const char* step = spec.namespaces ? "cannot make its namespaces" : "cannot make its process";
  if (spec.cgroup.empty()) return check(syscall(SYS_clone, flags | exit_signal, 0, id, 0, 0), step) == 0;
  const Fd cgroup = open_file(spec.cgroup, O_RDONLY | O_DIRECTORY);
  clone_args how{.flags = flags | CLONE_INTO_CGROUP,
                 .parent_tid = reinterpret_cast<uintptr_t>(id),
                 .exit_signal = exit_signal,
                 .cgroup = static_cast<uint64_t>(cgroup.get())};
  return check(syscall(SYS_clone3, &how, sizeof how), step, "in " + spec.cgroup) == 0;
}

/// It ends with its parent, which a change of uid undoes. A daemon that has ended shows in its end of the pipe.
void tie_to_daemon(int report) {
  check(prctl(PR_SET_PDEATHSIG, SIGKILL), "cannot tie it to the daemon");
  if (pollfd pipe{report, 0, 0}; poll(&pipe, 1, 0) != 0) _exit(1);
}

void map_own_ids(uid_t uid, gid_t gid) {
  write_text("/proc/self/setgroups", "deny");
  write_text("/proc/self/uid_map", cat(kNobody, " ", uid, " 1"));
  write_text("/proc/self/gid_map", cat(kNobody, " ", gid, " 1"));
}

/// A file that is passed for reading can be opened again by its descriptor's name, as far as its mode allows. So that
/// must let a jail's own uid read, and not even the file's owner write. The folders of such files are private.
void protect_shared_files(int passed) {
  for (int fd = 0; fd < passed; ++fd) {
    struct stat status {};
    check(fstat(fd, &status), "cannot examine a descriptor");
    if (!S_ISREG(status.st_mode) || (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDONLY) continue;
    if (const int seals = fcntl(fd, F_GET_SEALS); seals > 0 && (seals & F_SEAL_WRITE) != 0) continue;
    if ((status.st_mode & ACCESSPERMS) != kSharedMode && fchmod(fd, kSharedMode) < 0 && errno != EPERM &&
        errno != EROFS)
      check(-1, "cannot protect a shared file");
  }
}

void set_capabilities(bool keep) {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> sets{};
  if (keep) check(syscall(SYS_capget, &header, sets.data()), "cannot read its capabilities");
  for (auto& set : sets) set.effective = set.permitted;
  check(syscall(SYS_capset, &header, sets.data()), "cannot set its capabilities");
}

/// Its user namespace maps no id at all. Some hosts let only the capable make one. A fork server has none, since the
/// daemon can give uids only in namespaces that are directly below its own.
void take_uid(uid_t uid, bool own_users) {
  check(prctl(PR_SET_KEEPCAPS, 1), "cannot keep its capabilities");
  check(setgroups(0, nullptr), "cannot leave its groups");
  check(setresgid(uid, uid, uid), "cannot take the gid", cat(uid));
  check(setresuid(uid, uid, uid), "cannot take the uid", cat(uid));
  set_capabilities(true);
  if (own_users) check(unshare(CLONE_NEWUSER), "cannot make its user namespace");
}

void set_limits(const Spec& spec) {
  const auto lower = [](auto resource, rlim_t most) {
    rlimit limit{};
    getrlimit(resource, &limit);
    limit.rlim_cur = limit.rlim_max = std::min(limit.rlim_max, most);
    check(setrlimit(resource, &limit), "cannot set its limits");
  };
  lower(RLIMIT_CORE, 0);
  lower(RLIMIT_FSIZE, spec.largest_file);
  lower(RLIMIT_NOFILE, kMostDescriptors);
  // This is counted for each user namespace, with all that are below it.
  if (spec.namespaces && !spec.access.makes_clones) lower(RLIMIT_NPROC, spec.tasks);
}

void drop_privileges() {
  // Only the capable can shrink this set, and without new privileges it is of no use to anybody.
  for (int capability = 0; prctl(PR_CAPBSET_DROP, capability) == 0;) ++capability;
  set_capabilities(false);
  check(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "cannot forbid new privileges");
}

void load_filter(std::string program) {
  const sock_fprog filter{static_cast<uint16_t>(program.size() / sizeof(sock_filter)),
                          reinterpret_cast<sock_filter*>(program.data())};
  check(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter), "cannot load its seccomp filter");
}

struct Origin {
  int passed;
  int report;
  uid_t uid = geteuid();
  gid_t gid = getegid();
};

/// A PID namespace ends with its first process, and a fork server's clones must outlive the server. So the first is
/// one that does nothing. Its `id` stays taken for as long as there are clones.
void open_namespace_for_server(const Spec& spec, const Origin& origin, pid_t* id) {
  check(unshare(CLONE_NEWPID | (spec.first_uid == 0 ? CLONE_NEWUSER : 0)), "cannot make its namespaces");
  if (spec.first_uid == 0) map_own_ids(origin.uid, origin.gid);
  if (check(syscall(SYS_clone, CLONE_PARENT | CLONE_PARENT_SETTID, 0, id, 0, 0), "cannot make its first process") != 0)
    return;
  prctl(PR_SET_NAME, "sandpool-hold");
  check(chdir("/"), "cannot leave its folder");
  drop_privileges();
  check(prctl(PR_SET_DUMPABLE, 0), "cannot hide its first process");
  tie_to_daemon(origin.report);
  close_range(0, ~0U, 0);
  while (true) pause();
}

void confine(const Spec& spec, const Origin& origin, pid_t id) {
  // No other living process has its id, whichever daemon started it.
  const auto own_uid = spec.first_uid != 0 ? std::optional<uid_t>(spec.first_uid + id) : std::nullopt;
  if (spec.namespaces && !own_uid && !spec.access.makes_clones) map_own_ids(origin.uid, origin.gid);
  protect_shared_files(origin.passed);
  if (spec.namespaces) enter_own_root(spec, own_uid);
  if (spec.namespaces) check(sethostname("jail", 4), "cannot set its host name");
  const Fd ruleset = spec.landlock ? make_ruleset(spec, origin.passed) : Fd();
  if (own_uid) take_uid(*own_uid, !spec.access.makes_clones);
  set_limits(spec);
  drop_privileges();
  tie_to_daemon(origin.report);
  if (ruleset) enforce(ruleset);
  if (!spec.filter.data.empty()) load_filter(spec.filter.data);
}

void run(const Origin& origin, char** argv) {
  check(close_range(origin.passed, ~0U, CLOSE_RANGE_CLOEXEC), "cannot close its descriptors");
  const Fd file(origin.passed);
  const size_t size = size_of(file);
  void* shared = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (shared == MAP_FAILED) check(-1, "cannot read its spec");
  auto* started = static_cast<Started*>(shared);
  const auto spec = protocol::from_map<Spec>(
      protocol::decode(std::string_view(static_cast<char*>(shared), size).substr(sizeof *started)));

  if (spec.root_to_empty != 0) return empty_root_of(static_cast<pid_t>(spec.root_to_empty), spec.first_uid == 0);

  // A thread that moves only itself waits for no grace period, and nor does one that starts in its cgroup.
  for (const std::string& list : spec.task_lists) write_all(open_file(list, O_WRONLY).get(), "0", list);
  if (spec.access.makes_clones && spec.namespaces) open_namespace_for_server(spec, origin, &started->first);
  if (spec.access.makes_processes) prepare_to_keep();
  if (!split_off(spec, &started->program)) {
    if (!spec.access.makes_processes) return;
    close(origin.report);
    keep(started->program);
  }
  if (spec.access.makes_processes) leave_keeper();
  tie_to_daemon(origin.report);
  if (spec.confine) confine(spec, origin, started->first != 0 ? started->first : started->program);
  if (!spec.program.empty()) check(execv(spec.program.c_str(), argv), "cannot run", spec.program);
}

}  // namespace
}  // namespace sandpool::jail

int main(int argc, char** argv) {
  const int passed = argc >= 2 ? std::atoi(argv[1]) : 0;
  if (passed <= STDERR_FILENO) {
    std::fputs("sandpool-jail is started by sandpoold, and has no use by itself\n", stderr);
    return 2;
  }
  try {
    sandpool::jail::run({passed, passed + 1}, argv + 2);
    return 0;
  } catch (const std::exception& exception) {
    const std::string_view error = exception.what();
    return write(passed + 1, error.data(), error.size()) > 0 ? 1 : 2;
  }
}
