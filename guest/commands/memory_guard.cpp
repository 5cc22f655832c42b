#include "guest/commands/memory_guard.h"

#include <fcntl.h>
#include <sys/inotify.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/text.h"
#include "guest/boot/mounts.h"
#include "guest/counters.h"

namespace sandpool::guest {
namespace {

/// With less room than this for the files that they run from, commands make no headway.
constexpr uint64_t kLeastRoom = 4 * kMiB;
constexpr Millis kLongestPause{200};
constexpr Millis kShortestPause{10};
/// About the most that a command can take in a millisecond.
constexpr uint64_t kFastestGrowth = 2 * kMiB;
constexpr const char* kHugePages = "/proc/sys/vm/nr_hugepages";
constexpr uint64_t kWithheldPage = 2 * kMiB;
/// For the agent and the kernel, beside the commands.
constexpr uint64_t kKernelsRoom = 32 * kMiB;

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

uint64_t MemoryGuard::anonymous_bytes() const {
  if (limit_events_) return counter(open_commands("memory.stat"), "anon ").value_or(0);
  // The first counts the scratch disk too, as that is in memory.
  const auto [anonymous, files] = counters(figures_, "AnonPages:", "Shmem:");
  return (anonymous.value_or(0) - std::min(anonymous.value_or(0), files.value_or(0))) * kKiB;
}

void MemoryGuard::set_limit(uint64_t bytes) {
  if (const uint64_t used = anonymous_bytes(); used + kLeastRoom > bytes)
    throw Failure(Code::bad_request, cat("its processes hold ", format_size(used), " already; ask for more memory"));
  if (!limit_events_) return void(limit_ = bytes);
  if (whole_limit_ == 0) whole_limit_ = counter(open_commands("memory.max")).value_or(UINT64_MAX);
  if (std::exchange(limit_, std::min(bytes, whole_limit_)) != 0) write_text(kHugePages, "0");
  write_text(cat(kCommandsCgroup, "/memory.max"), cat(limit_));
  has_rest_to_withhold_ = true;
  if (has_container_engine()) return withhold_the_rest();  // containers are not among the commands
  // To withhold takes a while, so it is left until the commands pass this mark.
  const uint64_t held = counter(open_commands("memory.current")).value_or(0);
  write_text(cat(kCommandsCgroup, "/memory.high"), cat(held + (limit_ - std::min(limit_, held)) / 2));
}

// The host counts each page that the guest has ever written, and the kernel may hand out any page. So those beyond the
// limit become huge pages that nothing uses.
void MemoryGuard::withhold_the_rest() {
  has_rest_to_withhold_ = false;
  write_text(cat(kCommandsCgroup, "/memory.high"), "max");
  const uint64_t all = memory_figure("MemFree") + counter(open_commands("memory.current")).value_or(0);
  const uint64_t kept = limit_ + kKernelsRoom + memory_figure("MemTotal") / 128;
  if (all > kept) write_text(kHugePages, cat((all - kept) / kWithheldPage));
}

// Any large file fills the cache up to the limit, so this is common and must be cheap.
void MemoryGuard::on_limit_reached() {
  if (has_rest_to_withhold_) withhold_the_rest();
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
  const uint64_t used = anonymous_bytes();
  if (used > limit_) cgroups_.kill_largest();
  checking_ = cgroups_.any_populated();
  const Millis until_full((limit_ - std::min(used, limit_)) / kFastestGrowth);
  // A process takes a moment to give its memory back, and that must not cost a second one its life.
  const Millis pause = used > limit_ ? kLongestPause : std::clamp(until_full, kShortestPause, kLongestPause);
  if (checking_) timer_.after(pause, [this] { check_total(); });
}

}  // namespace sandpool::guest
