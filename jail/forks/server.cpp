#include "jail/forks/server.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>
#include <cstring>

#include "core/text.h"
#include "io/process.h"
#include "io/unix_socket.h"
#include "jail/forks/messages.h"
#include "jail/landlock_rights.h"

namespace sandpool::jail::forks {
namespace {

constexpr Millis kLongestAnswer{10'000};
/// Linux charges the server for each clone's page tables, namespaces and the like. This is for 4,096 clones.
constexpr uint64_t kKernelMemoryOfClones = 4 * kGiB;

/// The first end learns who sent each message.
std::pair<Fd, Fd> message_pair() {
  std::array<int, 2> ends{};
  check(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "cannot make a socket pair");
  std::pair<Fd, Fd> pair(ends[0], ends[1]);
  const int on = 1;
  check(setsockopt(ends[0], SOL_SOCKET, SO_PASSCRED, &on, sizeof on), "cannot set up a socket");
  return pair;
}

template <class Message>
std::string_view bytes_of(const Message& message, size_t size = sizeof(Message)) {
  return {reinterpret_cast<const char*>(&message), size};
}

struct Answer {
  Report report;
  pid_t sender = 0;
};

// There is room for the sender alone, so the kernel drops any descriptor.
Answer hear(const Fd& socket) {
  pollfd readable{socket.get(), POLLIN, 0};
  if (TEMP_FAILURE_RETRY(poll(&readable, 1, static_cast<int>(kLongestAnswer.count()))) <= 0)
    throw Failure(Code::unavailable, "it did not answer within " + format_duration(kLongestAnswer));
  Answer answer;
  iovec part{&answer.report, sizeof answer.report};
  alignas(cmsghdr) std::array<char, CMSG_LEN(sizeof(ucred))> control{};
  msghdr message{.msg_iov = &part, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
  if (recvmsg(socket.get(), &message, MSG_DONTWAIT) != sizeof answer.report)
    throw Failure(Code::unavailable, "it ended without an answer");
  if (const auto& step = answer.report.failed_step; step[0] != '\0') {
    const std::string words(step.data(), strnlen(step.data(), step.size()));
    throw Failure(Code::unavailable, errno_error("it cannot " + printable(words), answer.report.error).message);
  }
  const cmsghdr* header = CMSG_FIRSTHDR(&message);
  ucred sender{};
  if (header != nullptr && header->cmsg_type == SCM_CREDENTIALS) std::memcpy(&sender, CMSG_DATA(header), sizeof sender);
  if ((answer.sender = sender.pid) <= 0) throw Failure(Code::unavailable, "its answer has no sender");
  return answer;
}

void give_uid(pid_t clone, uid_t uid) {
  for (const char* map : {"/uid_map", "/gid_map"}) {
    const std::string path = cat("/proc/", clone, map);
    write_all(open_file(path, O_WRONLY).get(), cat(kInnerId, " ", uid, " 1"), path);
  }
}

}  // namespace

Policy allow_forking(Policy policy) {
  policy.allow_clones().allow_call("clone", 0, {kCloneFlags, kCloneFlags | kCloneNamespaces});
  policy.allow_call("unshare", 0, {CLONE_NEWCGROUP}).allow_call("prlimit64", 0, {0});
  policy.allow_call("prctl", 0, {PR_SET_PDEATHSIG, PR_CAPBSET_DROP, PR_SET_THP_DISABLE})
      .allow_call("madvise", 2, {kCollapse});
  return policy.allow_calls(
      "chdir pipe close_range setpgid setresuid setresgid capset landlock_create_ruleset landlock_restrict_self");
}

Server::Server(Confinement clones, std::shared_ptr<const Rules> rules, supervisor::Supervisor& parent)
    : confinement_(std::move(clones)), rules_(std::move(rules)), parent_(parent) {}

std::unique_ptr<io::Child> Server::start(io::Invocation invocation) {
  ResourceLimits bounds = confinement_.bounds;
  bounds.memory += kKernelMemoryOfClones;
  bounds.vcpus = std::max<uint64_t>(bounds.vcpus, io::usable_cores());  // a clone starts in the server's cgroup
  family_ = std::make_shared<Family>(*confinement_.jail, bounds, parent_);
  Fd servers_end;
  std::tie(socket_, servers_end) = message_pair();
  invocation.fds.resize(std::max<size_t>(invocation.fds.size(), kServerFd + 1), -1);
  invocation.fds[kServerFd] = servers_end.get();
  return family_->start_server(invocation, rules_.get());
}

// A thread that is busy takes no notice of the signal, and one may start or end meanwhile.
void Server::park(pid_t pid) {
  bool asked = false;
  for (const TimePoint deadline = Clock::now() + kLongestAnswer;; std::this_thread::sleep_for(Millis(1))) {
    for (const pid_t thread : io::threads_of(pid)) tgkill(pid, thread, kParkSignal);
    if (!std::exchange(asked, true)) io::send_with_fds(socket_.get(), bytes_of(Request{}), {});
    if (pollfd answered{socket_.get(), POLLIN, 0}; poll(&answered, 1, 1) > 0) {
      if (hear(socket_).report.threads == io::threads_of(pid).size()) break;
      asked = false;
    }
    if (Clock::now() > deadline) throw Failure(Code::unavailable, "not all of its threads can be stopped");
  }
}

// A fork and its end take time for each page that is mapped, and most of an emulator's pages are translated code.
void Server::use_huge_pages(pid_t pid) const {
  constexpr uint64_t kWorthwhile = 4 * kMiB;
  const std::string maps = read_text(cat("/proc/", pid, "/smaps"));
  Request request{Request::Kind::use_huge_pages};
  for (const std::string_view text : split(maps, '\n')) {
    const std::string line(text);
    uint64_t start = 0;
    uint64_t end = 0;
    uint64_t kib = 0;
    if (std::sscanf(line.c_str(), "%" SCNx64 "-%" SCNx64, &start, &end) == 2) {
      request.address = start;
      request.size = trim(line).ends_with(" 0") ? end - start : 0;  // with no file and no name
    } else if (std::sscanf(line.c_str(), "Anonymous: %" SCNu64, &kib) == 1 && kib * kKiB >= kWorthwhile &&
               request.size > 0) {
      io::send_with_fds(socket_.get(), bytes_of(request), {});
      hear(socket_);
    }
  }
}

void Server::prepare_to_fork(pid_t pid) {
  use_huge_pages(pid);
  if (confinement_.jail->has("namespaces")) confinement_.jail->empty_root_of(pid);
  inspection_.emplace(*confinement_.jail, pid);
}

Server::Clone Server::fork(const io::Invocation& invocation, int control_fd, const Cgroup& cgroup) const {
  const Jail& jail = *confinement_.jail;
  auto [socket, clones_end] = message_pair();
  const Request request{Request::Kind::fork, jail.has("namespaces")};
  io::send_with_fds(socket_.get(), bytes_of(request), std::array{clones_end.get()});
  clones_end.reset();

  // While the server forks.
  Order order{.descriptors = static_cast<uint32_t>(invocation.fds.size()),
              .control_fd = control_fd,
              .tasks = confinement_.bounds.tasks};
  const Fd null = open_file("/dev/null", O_RDWR);
  std::vector<int> passed = invocation.fds;
  std::ranges::replace(passed, -1, null.get());
  const std::vector<Fd> lists = cgroup.open_member_lists();
  for (const Fd& list : lists) passed.push_back(list.get());
  order.cgroups = lists.size();
  if (jail.has("landlock")) order.landlock = std::bit_cast<decltype(order.landlock)>(all_landlock_rights());
  const std::string filter = jail.has("seccomp") ? confinement_.rules->filter(confinement_.bounds.largest_file) : "";
  if (filter.size() > sizeof order.filter || passed.size() > kMostDescriptors)
    throw Failure(Code::internal, "its filter or its descriptors are too many");
  order.filter_length = filter.copy(reinterpret_cast<char*>(order.filter.data()), filter.size()) / sizeof(sock_filter);

  const pid_t pid = hear(socket).sender;
  Clone clone{family_, parent_.claim(pid)};
  const std::optional<uid_t> uid = jail.uid_for(pid);
  if (uid) give_uid(pid, *uid);
  order.own_uid = uid.has_value();
  io::send_with_fds(socket.get(), bytes_of(order, offsetof(Order, filter) + filter.size()), passed);
  hear(socket);
  // Its socket closes last.
  pollfd closed{socket.get(), POLLRDHUP, 0};
  poll(&closed, 1, static_cast<int>(kLongestAnswer.count()));
  inspection_.value().require_jailed(pid, cgroup, std::span(passed).first(order.descriptors));
  return clone;
}

}  // namespace sandpool::jail::forks
