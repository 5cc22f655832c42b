// A fork copies only the calling thread. The others wait in a signal handler, where the kernel has put all their
// registers on their stacks, so a clone can make each anew by returning from that handler in a new thread.
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "vmm/qemu/preload/fork.h"

namespace sandpool::vmm::qemu {
namespace {

/// Of the id in glibc's record of a thread, which starts at the thread pointer.
constexpr size_t kIdOffset = 0x2d0;
/// As the C library's own threads, since QEMU's filter allows no others.
constexpr int kThreadFlags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM |
                             CLONE_SETTLS | CLONE_PARENT_SETTID | CLONE_CHILD_CLEARTID;

struct Thread {
  ucontext_t* interrupted;
  void* pointer;
  int* id;
};

std::array<Thread, forks::kMostThreads> threads;
std::atomic<uint32_t> threads_seen;
std::atomic<uint32_t> parked;

int return_from_handler(void* interrupted) {
  asm volatile("mov %0, %%rsp\n\tsyscall" : : "r"(interrupted), "a"(SYS_rt_sigreturn) : "memory");
  __builtin_unreachable();
}

}  // namespace

int* own_thread_id() {
  int* const id = reinterpret_cast<int*>(static_cast<char*>(__builtin_thread_pointer()) + kIdOffset);
  return *id == gettid() ? id : nullptr;
}

void park(ucontext_t* interrupted) {
  if (const uint32_t index = threads_seen++; index < threads.size()) {
    threads[index] = {interrupted, __builtin_thread_pointer(), own_thread_id()};
    ++parked;
  }
  while (true) syscall(SYS_ppoll, nullptr, 0, nullptr, nullptr, 0);
}

uint32_t parked_threads() { return parked; }

bool revive_threads() {
  for (uint32_t i = 0; i < parked; ++i) {
    const Thread& thread = threads[i];
    void* const free_stack = reinterpret_cast<char*>(thread.interrupted) - 2 * sizeof(void*);
    if (clone(return_from_handler, free_stack, kThreadFlags, thread.interrupted, thread.id, thread.pointer, thread.id) <
        0)
      return false;
  }
  return true;
}

}  // namespace sandpool::vmm::qemu
