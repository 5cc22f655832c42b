#include "guest/network/own_connections.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/syscall.h>

#include <optional>

#include "core/text.h"
#include "guest/copies/borrowed_thread.h"
#include "guest/files/files.h"
#include "guest/network/interface.h"
#include "guest/proc.h"

namespace sandpool::guest {
namespace {

void make_impatient(BorrowedThread& thread, int fd) {
  const int one = 1;
  thread.write_scratch({reinterpret_cast<const char*>(&one), sizeof one});
  // Only the first is for a connection that has data to send.
  for (const int option : {TCP_USER_TIMEOUT, TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_KEEPCNT})
    thread.call(SYS_setsockopt, fd, IPPROTO_TCP, option, thread.scratch(), sizeof one);
  thread.call(SYS_setsockopt, fd, SOL_SOCKET, SO_KEEPALIVE, thread.scratch(), sizeof one);
}

}  // namespace

void time_own_connections_out() {
  const std::set<std::string> sockets = sockets_to_own_address();
  if (sockets.empty()) return;
  for (const pid_t process : other_processes()) {
    std::optional<BorrowedThread> thread;
    for (const int fd : numbered_entries(cat("/proc/", process, "/fd"))) {
      if (sockets.contains(link_target(cat("/proc/", process, "/fd/", fd))))
        make_impatient(thread ? *thread : thread.emplace(process), fd);
    }
  }
}

}  // namespace sandpool::guest
