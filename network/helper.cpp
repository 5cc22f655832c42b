#include "network/helper.h"

#include <sys/ioctl.h>
#include <sys/socket.h>

#include "io/unix_socket.h"

namespace sandpool::network {
namespace {

/// libslirp keeps 256 KiB for each connection.
constexpr jail::ResourceLimits kHelperBounds{.memory = 384 * kMiB, .tasks = 2};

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

Helper::Helper(const jail::Jail& jail) : cgroup(jail.make_cgroup(kHelperBounds)) {
  const std::string program = libexec_path("sandpool-net");
  static const auto rules = jail.rules_for(program, helper_policy());
  Fd their_frames;
  std::tie(frames, their_frames) = io::socket_pair();
  const Fd their_dials = open_questions(dials);
  const Fd their_lookups = open_questions(lookups);
  const io::Launch launch{.argv = {program},
                          .fds = {their_frames.get(), -1, -1, their_dials.get(), their_lookups.get()},
                          .own_session = false};
  child = jail.start(launch, rules.get(), kHelperBounds, cgroup.get());
}

}  // namespace sandpool::network
