#include "guest/cgroups.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "core/paths.h"
#include "core/text.h"
#include "core/units.h"
#include "guest/boot.h"

namespace sandpool::guest {
namespace {

constexpr std::string_view kRoot = "/sys/fs/cgroup";
constexpr std::string_view kCommands = "/sys/fs/cgroup/commands";
constexpr uint64_t kAgentReserve = 16 * kMiB;
constexpr uint64_t kMemoryPerTask = 256 * kKiB;

std::optional<uint64_t> counter(const Fd& file, const char* name) {
  std::array<char, 256> text{};
  if (pread(file.get(), text.data(), text.size() - 1, 0) <= 0) return {};
  const char* line = std::strstr(text.data(), name);
  if (line == nullptr) return {};
  return std::strtoull(line + std::strlen(name), nullptr, 10);
}

void set_up_parent() {
  if (!make_folders(std::string(kCommands), 0755)) return;
  const uint64_t memory = memory_figure("MemAvailable") - kAgentReserve;
  // The cpu controller makes all commands together one competitor of the agent.
  write_text(cat(kRoot, "/cgroup.subtree_control"), "+memory +pids +cpu");
  write_text(cat(kCommands, "/cgroup.subtree_control"), "+memory");
  write_text(cat(kCommands, "/memory.max"), cat(memory));
  write_text(cat(kCommands, "/pids.max"), cat(std::min<uint64_t>(memory / kMemoryPerTask, 30000)));
}

}  // namespace

Cgroup::Cgroup(std::string path) : path_(std::move(path)) {
  make_folders(path_, 0755);
  procs_ = open_file(path_ + "/cgroup.procs", O_WRONLY);
  events_ = open_file(path_ + "/cgroup.events", O_RDONLY);
  memory_events_ = open_file(path_ + "/memory.events", O_RDONLY);
}

Cgroup::Use Cgroup::use() const {
  const auto populated = counter(events_, "populated ");
  if (!populated) return Use::unknown;
  return *populated != 0 ? Use::populated : Use::empty;
}

uint64_t Cgroup::oom_kills() const { return counter(memory_events_, "oom_kill ").value_or(0); }

void Cgroup::kill_all() const {
  const Fd file(open((path_ + "/cgroup.kill").c_str(), O_WRONLY | O_CLOEXEC));
  if (file) std::ignore = write(file.get(), "1", 1);
}

Cgroups::Cgroups() { set_up_parent(); }

std::unique_ptr<Cgroup> Cgroups::take() {
  for (size_t left = spare_.size(); left > 0; --left) {
    auto cgroup = std::move(spare_.back());
    spare_.pop_back();
    const Cgroup::Use use = cgroup->use();
    if (use == Cgroup::Use::empty) return cgroup;
    if (use == Cgroup::Use::populated) spare_.push_front(std::move(cgroup));
  }
  set_up_parent();
  return std::make_unique<Cgroup>(cat(kCommands, "/", ++made_));
}

}  // namespace sandpool::guest
