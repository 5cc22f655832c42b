#include "vmm/jail/forks/family.h"

#include <sys/wait.h>

#include "core/text.h"
#include "io/process.h"

namespace sandpool::vmm::jail::forks {
namespace {

// The first process of a namespace ends only when all the others have been waited for, so any may be the next.
void end_children() {
  while (true) {
    const std::string children = io::text_or_nothing("/proc/thread-self/children");
    if (children.empty()) return;
    for (const std::string_view child : split(trim(children), ' ')) kill(std::stoi(std::string(child)), SIGKILL);
    waitpid(-1, nullptr, __WALL | __WNOTHREAD);
  }
}

}  // namespace

Family::~Family() { ended_.set_value(); }

std::unique_ptr<io::Child> Family::start_server(const std::function<std::unique_ptr<io::Child>(const Cgroup*)>& start) {
  std::packaged_task<std::unique_ptr<io::Child>()> job([&] { return start(cgroup_.get()); });
  auto started = job.get_future();
  thread_ = std::jthread([job = std::move(job), ended = ended_.get_future()]() mutable {
    job();
    ended.wait();
    end_children();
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

}  // namespace sandpool::vmm::jail::forks
