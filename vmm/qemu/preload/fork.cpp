// sandpool-qemu-fork.so: preloaded into QEMU, it turns that into a fork server when the daemon says so.
//
// A clone inherits the code that the emulator has translated, which no snapshot can hold. The library assumes nothing
// of QEMU's insides: it parks the threads where they wait, and gives each clone new threads and new descriptors.
#include "vmm/qemu/preload/fork.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <csignal>
#include <cstring>

namespace sandpool::vmm::qemu {
namespace {

OwnFilter own_filter;

/// Ends the server if the daemon has gone. `socket` stays -1 unless one comes with the request.
forks::Request next_request(int& socket) {
  forks::Request request;
  iovec part{&request, sizeof request};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof socket)> control{};
  msghdr message{.msg_iov = &part, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
  if (recvmsg(forks::kServerFd, &message, 0) != sizeof request) _exit(0);
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message)) std::memcpy(&socket, CMSG_DATA(header), sizeof socket);
  return request;
}

// What a clone adds stays in small pages. If this fails, forking is only slower.
void use_huge_pages(const forks::Request& request) {
  prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0);
  syscall(SYS_madvise, request.address, request.size, forks::kCollapse);
  prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
}

/// Returns only in a clone.
void serve() {
  int* const id = own_thread_id();
  if (id == nullptr || chdir("/") < 0) {
    report(forks::kServerFd, id == nullptr ? "find its threads' ids in this C library" : "leave its folder");
    _exit(1);
  }
  while (true) {
    int socket = -1;
    const forks::Request request = next_request(socket);
    if (request.kind == forks::Request::Kind::use_huge_pages) use_huge_pages(request);
    if (request.kind != forks::Request::Kind::fork) {
      report(forks::kServerFd);
      continue;
    }
    const uint64_t flags = forks::kCloneFlags | (request.namespaces ? forks::kCloneNamespaces : 0);
    const long clone = syscall(SYS_clone, flags, nullptr, nullptr, id, 0);
    if (clone == 0) return become_clone(socket, request.namespaces, own_filter);
    if (clone < 0) report(socket, request.namespaces ? "make its namespaces" : "make its process");
    close(socket);
  }
}

// A recursive lock remembers its holder's id, which is another in a clone. So threads are parked only while they are
// idle, when they hold none: the first in `ppoll`, which a signal ends, and the others also on a futex.
bool was_idle(const ucontext_t& interrupted, bool first) {
  constexpr std::array<unsigned char, 2> kSystemCall{0x0f, 0x05};
  const greg_t* registers = interrupted.uc_mcontext.gregs;
  const auto* next = std::bit_cast<const unsigned char*>(registers[REG_RIP]);
  if (registers[REG_RAX] == -EINTR) return std::memcmp(next - kSystemCall.size(), kSystemCall.data(), 2) == 0;
  return !first && registers[REG_RAX] == SYS_futex && std::memcmp(next, kSystemCall.data(), 2) == 0;  // to be restarted
}

void on_park_signal(int /*number*/, siginfo_t* /*sender*/, void* context) {
  auto* const interrupted = static_cast<ucontext_t*>(context);
  const bool first = gettid() == getpid();
  if (!was_idle(*interrupted, first)) return;
  if (!first) park(interrupted);
  const int error = errno;
  serve();
  errno = error;
}

[[gnu::constructor]] void listen_for_park_signal() {
  struct sigaction action {};
  action.sa_sigaction = on_park_signal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigfillset(&action.sa_mask);
  sigaction(forks::kParkSignal, &action, nullptr);
}

template <class Function>
Function* next(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace
}  // namespace sandpool::vmm::qemu

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's names are reserved
#pragma GCC visibility push(default)

// QEMU's threads block every signal.
extern "C" int pthread_sigmask(int how, const sigset_t* signals, sigset_t* before) {
  namespace qemu = sandpool::vmm::qemu;
  static auto* const original = qemu::next<decltype(pthread_sigmask)>("pthread_sigmask");
  if (signals == nullptr || how == SIG_UNBLOCK) return original(how, signals, before);
  sigset_t fewer = *signals;
  sigdelset(&fewer, qemu::forks::kParkSignal);
  return original(how, &fewer, before);
}

// QEMU keeps the guest's memory from its children.
extern "C" int madvise(void* address, size_t size, int advice) {
  return advice == MADV_DONTFORK ? 0 : static_cast<int>(syscall(SYS_madvise, address, size, advice));
}

extern "C" int seccomp_load(void* filter) {
  namespace qemu = sandpool::vmm::qemu;
  std::array<int, 2> ends{};
  if (pipe(ends.data()) < 0) return -errno;
  const int result = qemu::next<int(void*, int)>("seccomp_export_bpf")(filter, ends[1]);
  close(ends[1]);
  const ssize_t size = read(ends[0], qemu::own_filter.steps.data(), sizeof qemu::own_filter.steps);
  close(ends[0]);
  qemu::own_filter.length = size > 0 ? size / sizeof(sock_filter) : 0;
  return result;
}

#pragma GCC visibility pop
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
