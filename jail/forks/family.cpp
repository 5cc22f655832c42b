#include "jail/forks/family.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include "core/text.h"

namespace sandpool::jail::forks {
namespace {

// The first process of a namespace ends only when all the others have been waited for, so any may be the next.
void end_children(const Fd& list) {
  std::array<char, 4 * kKiB> buffer{};
  while (true) {
    const ssize_t size = pread(list.get(), buffer.data(), buffer.size(), 0);
    if (size <= 0) return;
    const std::string_view children(buffer.data(), size);
    // A space follows each id, so one that is cut off has none.
    for (const std::string_view child : split(children.substr(0, children.rfind(' ')), ' '))
      kill(std::stoi(std::string(child)), SIGKILL);
    waitpid(-1, nullptr, __WALL | __WNOTHREAD);
  }
}

}  // namespace

Family::~Family() { ended_.set_value(); }

std::unique_ptr<io::Child> Family::start_server(const std::function<std::unique_ptr<io::Child>(const Cgroup*)>& start) {
  std::packaged_task<std::unique_ptr<io::Child>()> job([&] {
    children_ = open_file("/proc/thread-self/children", O_RDONLY);
    return start(cgroup_.get());
  });
  auto started = job.get_future();
  thread_ = std::jthread([this, job = std::move(job), ended = ended_.get_future()]() mutable {
    job();
    ended.wait();
    end_children(children_);
  });
  auto server = started.get();
  claimed_.insert(server->pid());
  return server;
}

std::shared_ptr<void> Family::claim(pid_t clone) {
  const std::lock_guard lock(mutex_);
  if (!claimed_.insert(clone).second) throw Failure(Code::unavailable, "the process that answered is not new");
  return {nullptr, [self = shared_from_this(), clone](void* /*none*/) {
            const std::lock_guard ending(self->mutex_);
            self->claimed_.erase(clone);
          }};
}

}  // namespace sandpool::jail::forks
