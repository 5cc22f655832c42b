// The parts of sandpool-qemu-fork.so. They run while QEMU's threads are parked, whatever locks those hold, so they
// allocate nothing and use the C library only for system calls.
#pragma once

#include <ucontext.h>

#include "jail/forks/messages.h"

namespace sandpool::vmm::qemu {

namespace forks = jail::forks;

/// Where the C library keeps the calling thread's id. Null if that is not where it is expected.
int* own_thread_id();
/// In a signal handler, on any thread but the first.
[[noreturn]] void park(ucontext_t* interrupted);
uint32_t parked_threads();
/// In a clone: each parked thread goes on from where it was interrupted. False if one cannot be made.
bool revive_threads();

/// QEMU's own seccomp filter, which forbids forking, and so is loaded only by its clones.
struct OwnFilter {
  std::array<sock_filter, BPF_MAXINSNS> steps;
  size_t length = 0;
};

void report(int socket, const char* failed_step = nullptr);
/// Takes a new clone through the steps of its jail. Any that fails ends the process.
void become_clone(int socket, bool namespaces, const OwnFilter& own_filter);

}  // namespace sandpool::vmm::qemu
