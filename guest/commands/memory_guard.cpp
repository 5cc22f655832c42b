#include "guest/commands/memory_guard.h"

#include <fcntl.h>
#include <sys/inotify.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/text.h"
#include "guest/counters.h"

namespace sandpool::guest {
namespace {

/// With less room than this for the files that they run from, commands make no headway.
constexpr uint64_t kLeastRoom = 4 * kMiB;
constexpr Millis kLongestPause{200};
constexpr Millis kShortestPause{10};
/// About the most that a command can take in a millisecond.
constexpr uint64_t kFastestGrowth = 2 * kMiB;

Fd open_commands(const char* name) { return Fd(open(cat(kCommandsCgroup, "/", name).c_str(), O_RDONLY | O_CLOEXEC)); }

}  // namespace

MemoryGuard::MemoryGuard(const Platform& platform, Cgroups& cgroups) : limit_(platform.memory), cgroups_(cgroups) {
  if (!platform.own_kernel) {
    figures_ = open_file("/proc/meminfo", O_RDONLY);
    return;
  }
  Fd events(check(inotify_init1(IN_CLOEXEC | IN_NONBLOCK), "cannot watch the memory limit"));
  check(inotify_add_watch(events.get(), cat(kCommandsCgroup, "/memory.events").c_str(), IN_MODIFY),
        "cannot watch the memory limit");
  limit_events_.emplace(std::move(events), [this] { on_limit_reached(); }).want(true, false);
}

void MemoryGuard::on_command_started() {
  if (!limit_events_ && !std::exchange(checking_, true)) timer_.after(kShortestPause, [this] { check_total(); });
}

// Any large file fills the cache up to the limit, so this is common and must be cheap.
void MemoryGuard::on_limit_reached() {
  limit_events_->want(false, false);
  timer_.after(kLongestPause, [this] {
    std::array<char, 1024> ignored{};
    std::ignore = read(limit_events_->fd(), ignored.data(), ignored.size());
    limit_events_->want(true, false);
    check_cache();
  });
}

void MemoryGuard::check_cache() {
  const Fd figures = open_commands("memory.stat");
  const auto limit = counter(open_commands("memory.max"));
  const auto used = counter(open_commands("memory.current"));
  if (!figures || limit.value_or(0) == 0 || !used) return;  // root in the guest has lifted the limit
  const auto [active, inactive, slab] = counters(figures, "\nactive_file ", "\ninactive_file ", "\nslab_reclaimable ");
  const uint64_t cache = active.value_or(0) + inactive.value_or(0) + slab.value_or(0);
  if (*used + kLeastRoom > *limit + cache) cgroups_.kill_largest();
}

void MemoryGuard::check_total() {
  // The first counts the scratch disk too, as that is in memory.
  const auto [anonymous, files] = counters(figures_, "AnonPages:", "Shmem:");
  const uint64_t used = (anonymous.value_or(0) - std::min(anonymous.value_or(0), files.value_or(0))) * kKiB;
  if (used > limit_) cgroups_.kill_largest();
  checking_ = cgroups_.any_populated();
  const Millis until_full((limit_ - std::min(used, limit_)) / kFastestGrowth);
  // A process takes a moment to give its memory back, and that must not cost a second one its life.
  const Millis pause = used > limit_ ? kLongestPause : std::clamp(until_full, kShortestPause, kLongestPause);
  if (checking_) timer_.after(pause, [this] { check_total(); });
}

}  // namespace sandpool::guest
