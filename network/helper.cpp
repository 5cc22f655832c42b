#include "network/helper.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "io/unix_socket.h"
#include "network/proxy_messages.h"
#include "network/questions.h"

namespace sandpool::network {
namespace {

/// libslirp keeps 256 KiB for each connection, and the proxy about as much.
constexpr jail::ResourceLimits kHelperBounds{.memory = 384 * kMiB, .tasks = 2};
constexpr const char* kKeptHandover = "handover";

/// Without the file, the proxy trusts no server.
Fd open_trusted_certificates() {
  const std::string named = environment("SSL_CERT_FILE");
  return Fd(open(named.empty() ? "/etc/ssl/certs/ca-certificates.crt" : named.c_str(), O_RDONLY | O_CLOEXEC));
}

}  // namespace

std::pair<Fd, Fd> message_pair() {
  std::array<int, 2> ends{};
  check(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "cannot make a socket pair");
  std::pair<Fd, Fd> pair(ends[0], ends[1]);
  set_nonblocking(pair.first.get());
  return pair;
}

// Without setsockopt there is no source routing, and without an address in a send no other peer.
jail::Policy helper_policy() {
  jail::Policy policy;
  policy.allow_calls("eventfd2 dup2 recvfrom recvmsg shutdown getsockopt getsockname getpeername");
  return policy.allow_call("sendto", 4, {0}, UINT64_MAX).allow_call("ioctl", 1, {FIONREAD});
}

void HelperProcess::start(const jail::Jail& jail, const jail::Rules* rules, io::Invocation invocation, int handover_fd,
                          std::string_view kind, const HelperSupervision& supervision) {
  cgroup = jail.make_cgroup(kHelperBounds, supervision.supervisor);
  auto [handover, their_handover] = message_pair();
  invocation.fds.at(handover_fd) = their_handover.get();
  invocation.own_session = false;
  child = jail.start(invocation, rules, kHelperBounds, cgroup.get(), supervision.supervisor);
  if (supervision.supervisor == nullptr) return;
  supervision.supervisor->keep(child->pid(),
                               {std::string(kind),
                                supervisor::to_label(HelperLabel{supervision.rules, cgroup->paths(), kHelpersVersion}),
                                supervision.machine,
                                {{std::string(supervisor::kJournalFile), supervision.journal},
                                 {kKeptHandover, std::make_shared<Fd>(std::move(handover))}}});
}

void HelperProcess::take_over(supervisor::Supervisor& supervisor, const supervisor::Survivor& survivor,
                              std::span<const int> sockets) {
  cgroup = std::make_unique<jail::Cgroup>(supervisor::from_label<HelperLabel>(survivor.label).cgroup);
  child = supervisor.take_over(survivor.pid);
  try {
    io::send_with_fds(survivor.files.at(kKeptHandover)->get(), "!", sockets);
  } catch (const Failure&) {
    // It has ended.
  }
}

std::array<Fd, 3> Helper::open_sockets() {
  std::array<Fd, 3> theirs;
  std::tie(frames, theirs[0]) = io::socket_pair();
  std::tie(dials, theirs[1]) = message_pair();
  std::tie(lookups, theirs[2]) = message_pair();
  return theirs;
}

Helper::Helper(const jail::Jail& jail, const HelperSupervision& supervision) {
  const std::string program = libexec_path("sandpool-net");
  static const auto rules = jail.rules_for(program, helper_policy());
  const std::array<Fd, 3> theirs = open_sockets();
  start(jail, rules.get(), {.argv = {program}, .fds = {theirs[0].get(), -1, -1, theirs[1].get(), theirs[2].get(), -1}},
        kHandoverFd, kKind, supervision);
}

Helper::Helper(supervisor::Supervisor& supervisor, const supervisor::Survivor& survivor) {
  const std::array<Fd, 3> theirs = open_sockets();
  take_over(supervisor, survivor, std::array{theirs[0].get(), theirs[1].get(), theirs[2].get()});
}

Proxy::Proxy(const jail::Jail& jail, const HelperSupervision& supervision, const Fd& their_control) {
  const std::string program = libexec_path("sandpool-proxy");
  static const auto rules = jail.rules_for(program, helper_policy());
  const Fd trusted = open_trusted_certificates();
  start(jail, rules.get(), {.argv = {program}, .fds = {their_control.get(), -1, -1, -1, trusted.get()}},
        kProxyHandoverFd, kKind, supervision);
}

Proxy::Proxy(supervisor::Supervisor& supervisor, const supervisor::Survivor& survivor) {
  Fd theirs;
  std::tie(control, theirs) = message_pair();
  take_over(supervisor, survivor, std::array{theirs.get()});
}

std::string make_authority(const jail::Jail& jail) {
  return jail.run_tool({.argv = {libexec_path("sandpool-proxy"), "authority"}}, jail::Policy(), kHelperBounds);
}

}  // namespace sandpool::network
