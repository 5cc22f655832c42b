#include "network/helper.h"

#include <sys/ioctl.h>
#include <sys/socket.h>

#include "io/unix_socket.h"

namespace sandpool::network {
namespace {

/// libslirp keeps 256 KiB for each connection.
constexpr jail::ResourceLimits kHelperBounds{.memory = 384 * kMiB, .tasks = 2};
constexpr const char* kKeptHandover = "handover";

/// Returns the helper's end.
Fd open_questions(Fd& ours) {
  std::array<int, 2> ends{};
  check(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "cannot make a socket pair");
  Fd theirs(ends[1]);
  ours.reset(ends[0]);
  set_nonblocking(ours.get());
  return theirs;
}

}  // namespace

// Without setsockopt there is no source routing, and without an address in a send no other peer.
jail::Policy helper_policy() {
  jail::Policy policy;
  policy.allow_calls("eventfd2 dup2 recvfrom recvmsg shutdown getsockopt getsockname getpeername");
  return policy.allow_call("sendto", 4, {0}, UINT64_MAX).allow_call("ioctl", 1, {FIONREAD});
}

std::array<Fd, 3> Helper::open_sockets() {
  Fd their_frames;
  std::tie(frames, their_frames) = io::socket_pair();
  return {std::move(their_frames), open_questions(dials), open_questions(lookups)};
}

Helper::Helper(const jail::Jail& jail, const HelperSupervision& supervision)
    : cgroup(jail.make_cgroup(kHelperBounds, supervision.supervisor)) {
  const std::string program = libexec_path("sandpool-net");
  static const auto rules = jail.rules_for(program, helper_policy());
  const std::array<Fd, 3> theirs = open_sockets();
  const auto handover = std::make_shared<Fd>();
  const Fd their_handover = open_questions(*handover);
  const io::Invocation invocation{
      .argv = {program},
      .fds = {theirs[0].get(), -1, -1, theirs[1].get(), theirs[2].get(), their_handover.get()},
      .own_session = false};
  child = jail.start(invocation, rules.get(), kHelperBounds, cgroup.get(), supervision.supervisor);
  if (supervision.supervisor == nullptr) return;
  supervision.supervisor->keep(
      child->pid(), {std::string(kKind),
                     supervisor::to_label(HelperLabel{supervision.rules, cgroup->paths()}),
                     supervision.machine,
                     {{std::string(supervisor::kJournalFile), supervision.journal}, {kKeptHandover, handover}}});
}

Helper::Helper(supervisor::Supervisor& supervisor, const supervisor::Survivor& survivor)
    : cgroup(std::make_unique<jail::Cgroup>(supervisor::from_label<HelperLabel>(survivor.label).cgroup)),
      child(supervisor.take_over(survivor.pid)) {
  const std::array<Fd, 3> theirs = open_sockets();
  try {
    io::send_with_fds(survivor.files.at(kKeptHandover)->get(), "!",
                      std::array{theirs[0].get(), theirs[1].get(), theirs[2].get()});
  } catch (const Failure&) {
    // It has ended.
  }
}

}  // namespace sandpool::network
