// Making the random generators inside a process take a new seed from the kernel.
//
// OpenSSL and BoringSSL do that by themselves in a child of `fork`, and each keeps a note by which it tells. Changing
// that note works on any build of them, linked in any way, and runs no code in the process.
#pragma once

#include <sys/types.h>

namespace sandpool::guest {

/// Each of them reseeds when it is next used. The process must be stopped. Throws Failure.
void expire_generators(pid_t process);

}  // namespace sandpool::guest
