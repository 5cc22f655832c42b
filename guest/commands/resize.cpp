// Makes a running sandbox smaller than its machine. Root can undo all of this, so the host keeps count too.
#include <fcntl.h>
#include <sched.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "core/text.h"
#include "guest/boot/mounts.h"
#include "guest/commands/process_table.h"
#include "guest/ops.h"
#include "guest/proc.h"

namespace sandpool::guest {
namespace {

void use_processors(uint64_t count) {
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  for (uint64_t i = 0; i < count; ++i) CPU_SET(i, &allowed);
  std::vector<pid_t> processes = other_processes();
  processes.push_back(getpid());
  for (const pid_t process : processes) {
    for (const pid_t thread : threads_of(process)) sched_setaffinity(thread, sizeof allowed, &allowed);
  }
}

/// A file takes up the rest. Its blocks are never written, so they take no room on the host.
void use_disk(uint64_t bytes) {
  const std::string path = cat(kOwnScratch, "/withheld");
  unlink(path.c_str());
  struct statvfs disk {};
  check(statvfs(kOwnScratch, &disk), "cannot measure the disk");
  const uint64_t used = (disk.f_blocks - disk.f_bfree) * disk.f_frsize;
  const uint64_t room = used + disk.f_bavail * disk.f_frsize;
  if (used > bytes)
    throw Failure(Code::bad_request, cat("its files take ", format_size(used), " already; ask for more disk"));
  if (room <= bytes) return;
  check(fallocate(open_file(path, O_WRONLY | O_CREAT).get(), 0, 0, static_cast<off_t>(room - bytes)),
        "cannot shrink the disk");
}

}  // namespace

void add_resize_op(Calls& calls, ProcessTable& process_table) {
  calls.answer<protocol::guest::SetSize>("set_size", [&process_table](const protocol::guest::SetSize& size) {
    if (size.vcpus) use_processors(*size.vcpus);
    if (size.memory) process_table.memory_guard().set_limit(*size.memory);
    if (size.disk) use_disk(*size.disk);
    return protocol::Empty{};
  });
}

}  // namespace sandpool::guest
