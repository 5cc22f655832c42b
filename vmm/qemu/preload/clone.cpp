// The steps that confine a new clone. It has its namespaces from the fork, and the server's root, which is empty.
#include <fcntl.h>
#include <linux/capability.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <string_view>
#include <tuple>

#include "vmm/qemu/preload/fork.h"

namespace sandpool::vmm::qemu {
namespace {

/// Above all that the clone is to have.
constexpr int kSocket = forks::kMostDescriptors;

long require(long result, const char* step) {
  if (result >= 0) return result;
  report(kSocket, step);
  _exit(1);
}

// Descriptors that arrive get the lowest free numbers, so with none left open each takes its predecessor's place.
void replace_descriptors(forks::Order& order) {
  std::array<bool, forks::kMostDescriptors> nonblocking{};
  for (int fd = 0; fd < forks::kMostDescriptors; ++fd) {
    const int flags = fcntl(fd, F_GETFL);
    nonblocking[fd] = flags >= 0 && (flags & O_NONBLOCK) != 0;
  }
  require(close_range(0, kSocket - 1, 0), "close the server's descriptors");
  require(close_range(kSocket + 1, ~0U, 0), "close the server's descriptors");

  iovec part{&order, sizeof order};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int) * forks::kMostDescriptors)> control{};
  msghdr message{.msg_iov = &part, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
  if (recvmsg(kSocket, &message, 0) <= 0 || (message.msg_flags & MSG_CTRUNC) != 0) _exit(1);
  for (int fd = 0; fd < static_cast<int>(order.descriptors); ++fd) {
    if (nonblocking[fd]) require(fcntl(fd, F_SETFL, O_NONBLOCK), "set up a descriptor");
  }
}

// A thread that moves only itself waits for no grace period.
void join_cgroups(const forks::Order& order) {
  for (uint32_t i = 0; i < order.cgroups; ++i) {
    const int list = static_cast<int>(order.descriptors + i);
    require(write(list, "0", 1), "join its cgroup");
    close(list);
  }
}

// The C library's own calls would wait for the threads that it believes there are.
void take_uid() {
  require(syscall(SYS_setresgid, forks::kInnerId, forks::kInnerId, forks::kInnerId), "take its gid");
  require(syscall(SYS_setresuid, forks::kInnerId, forks::kInnerId, forks::kInnerId), "take its uid");
}

/// Those that it has in its new user namespace.
void drop_capabilities() {
  for (int capability = 0; prctl(PR_CAPBSET_DROP, capability) == 0;) ++capability;
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> none{};
  require(syscall(SYS_capset, &header, none.data()), "drop its capabilities");
}

void refuse_all_paths(const forks::Order& order) {
  const auto rules = static_cast<int>(require(
      syscall(SYS_landlock_create_ruleset, order.landlock.data(), sizeof order.landlock, 0), "make Landlock's rules"));
  require(syscall(SYS_landlock_restrict_self, rules, 0), "enforce Landlock's rules");
  close(rules);
}

void load_filter(const sock_filter* steps, size_t length) {
  const sock_fprog filter{static_cast<uint16_t>(length), const_cast<sock_filter*>(steps)};
  require(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter), "load a seccomp filter");
}

}  // namespace

void report(int socket, const char* failed_step) {
  forks::Report report{.error = failed_step != nullptr ? errno : 0, .threads = parked_threads() + 1};
  if (failed_step != nullptr) std::strncpy(report.failed_step.data(), failed_step, report.failed_step.size() - 1);
  send(socket, &report, sizeof report, MSG_NOSIGNAL);
}

void become_clone(int socket, bool namespaces, const OwnFilter& own_filter) {
  if (dup2(socket, kSocket) < 0) _exit(1);
  report(kSocket);
  forks::Order order;
  replace_descriptors(order);
  join_cgroups(order);
  require(setpgid(0, 0), "leave the server's process group");
  if (namespaces) {
    require(unshare(CLONE_NEWCGROUP), "make its cgroup namespace");
    if (order.own_uid) take_uid();
    const rlimit tasks{order.tasks, order.tasks};
    require(setrlimit(RLIMIT_NPROC, &tasks), "limit its threads");
    drop_capabilities();
  }
  require(prctl(PR_SET_PDEATHSIG, SIGKILL), "tie itself to the supervisor");  // which a change of uid would undo
  require(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "forbid new privileges");
  if (order.landlock[0] != 0) refuse_all_paths(order);
  if (order.filter_length > 0) load_filter(order.filter.data(), order.filter_length);
  load_filter(own_filter.steps.data(), own_filter.length);
  // With the daemon gone, the signal that ties it would never come.
  const forks::Report done;
  if (send(kSocket, &done, sizeof done, MSG_NOSIGNAL) < 0) _exit(1);
  close(kSocket);
  // The daemon inspects it while it has one thread, from which all others then inherit their confinement.
  pollfd first_command{order.control_fd, POLLIN, 0};
  poll(&first_command, 1, -1);
  if (revive_threads()) return;
  constexpr std::string_view kLastWords = "cannot make its threads\n";
  std::ignore = write(STDERR_FILENO, kLastWords.data(), kLastWords.size());
  _exit(1);
}

}  // namespace sandpool::vmm::qemu
