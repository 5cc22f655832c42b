#include "bench/load/chaos/faults.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/vfs.h>

#include <algorithm>
#include <filesystem>

#include "core/text.h"
#include "io/unix_socket.h"
#include "protocol/replies.h"

namespace sandpool::load::chaos {
namespace {

constexpr Millis kConnectPatience = std::chrono::seconds(1);
constexpr Millis kTopUp{100};
constexpr Millis kFlicker{10};
constexpr uint64_t kMostSpareDescriptors = 32;

/// Whether it still runs its parent's program, as a child does for a moment before it becomes a VMM.
bool is_unborn(pid_t child, pid_t parent) {
  std::error_code gone;
  return std::filesystem::equivalent(cat("/proc/", child, "/exe"), cat("/proc/", parent, "/exe"), gone);
}

}  // namespace

bool FaultInjector::strike(const PlannedFault& strike) {
  try {
    switch (strike.kind) {
      case FaultKind::kill:
        return io::signal_process(choose_process(strike.dice), SIGKILL);
      case FaultKind::stop:
      case FaultKind::stop_and_continue:
        return stop_process(strike);
      case FaultKind::drop_mid_frame:
        return drop_mid_frame(strike);
      case FaultKind::drop_mid_upload:
      case FaultKind::drop_mid_stream:
      case FaultKind::drop_mid_fork:
      case FaultKind::drop_queued:
        return Workload(state_).get_halfway(strike.kind, strike.dice, daemon_.most_machines());
      case FaultKind::descriptor_limit:
        return limit_descriptors(strike);
      case FaultKind::connection_flood:
        return flood(strike);
      case FaultKind::disk_full:
        return fill_disk(strike);
    }
  } catch (const Failure&) {
    // Another fault was in its way.
  }
  return false;
}

// A child of the daemon or its supervisor, or one of that child's own, which is what gVisor's kernel is. Below that are
// the guest's.
Fd FaultInjector::choose_process(uint64_t dice) const {
  pid_t chosen = 0;
  Fd process;
  for (uint64_t depth = 1 + dice % 2; depth > 0; --depth) {
    const auto candidates = [this, parent = chosen] { return parent == 0 ? daemon_.children() : children_of(parent); };
    const std::vector<pid_t> children = candidates();
    if (children.empty()) break;
    chosen = children[mix(dice + depth) % children.size()];
    Fd child = io::open_process(chosen);
    // Its id may have passed to a stranger before it was opened, and its parent's since.
    if (std::ranges::count(candidates(), chosen) == 0 || (process && !io::signal_process(process, 0))) return {};
    if (is_unborn(chosen, daemon_.pid()) || is_unborn(chosen, daemon_.supervisor())) return {};
    process = std::move(child);
  }
  return process;
}

bool FaultInjector::stop_process(const PlannedFault& strike) {
  Fd process = choose_process(strike.dice);
  if (!io::signal_process(process, SIGSTOP)) return false;
  if (strike.kind == FaultKind::stop) {
    std::erase_if(stopped_, [](const Fd& earlier) { return !io::signal_process(earlier, 0); });
    stopped_.push_back(std::move(process));
  } else {
    state_.rest_until(Clock::now() + strike.lasts);
    io::signal_process(process, SIGCONT);
  }
  return true;
}

void FaultInjector::continue_all() {
  for (const Fd& process : std::exchange(stopped_, {})) io::signal_process(process, SIGCONT);
}

// A whole request goes first, so that the connection has something to lose.
bool FaultInjector::drop_mid_frame(const PlannedFault& strike) {
  std::string frames;
  protocol::append_frame(frames, protocol::request_frame(1, "acquire", {}));
  const size_t whole = frames.size();
  const protocol::Map command{{"argv", protocol::Array{"cat"}}, {"stdin", contents(strike.dice, 0, 32 * kKiB)}};
  protocol::append_frame(frames, protocol::request_frame(2, "run", command));
  const size_t cut = whole + 1 + mix(strike.dice) % (strike.dice % 4 == 0 ? 3 : frames.size() - whole - 1);
  const Fd connection = io::connect_to(daemon_.socket(), kConnectPatience);
  if (send(connection.get(), frames.data(), cut, MSG_DONTWAIT | MSG_NOSIGNAL) <= static_cast<ssize_t>(whole))
    return false;
  state_.rest_until(Clock::now() + strike.lasts / 4);
  return true;
}

// Under a steady limit, work always fails at its first step. One that flickers lets it reach the later ones.
bool FaultInjector::limit_descriptors(const PlannedFault& strike) {
  const pid_t daemon = daemon_.pid();
  rlimit usual{};
  check(prlimit(daemon, RLIMIT_NOFILE, nullptr, &usual), "cannot read the daemon's descriptor limit");
  const Millis step = strike.dice % 3 == 0 ? strike.lasts : kFlicker;
  const TimePoint end = Clock::now() + strike.lasts;
  uint64_t dice = strike.dice;
  do {
    dice = mix(dice + 1);
    const rlim_t wanted = dice % 3 == 0 ? 3 : count_descriptors(daemon) + mix(dice) % kMostSpareDescriptors;
    const rlimit lowered{std::min(wanted, usual.rlim_cur), usual.rlim_max};
    check(prlimit(daemon, RLIMIT_NOFILE, &lowered, nullptr), "cannot lower the daemon's descriptor limit");
    state_.rest_until(Clock::now() + step);
  } while (!state_.calm && Clock::now() < end);
  check(prlimit(daemon, RLIMIT_NOFILE, &usual, nullptr), "cannot restore the daemon's descriptor limit");
  return true;
}

bool FaultInjector::flood(const PlannedFault& strike) {
  std::vector<Fd> connections;
  while (connections.size() < 2 * DaemonUnderTest::kMostClients && !state_.calm)
    connections.push_back(io::connect_to(daemon_.socket(), kConnectPatience));
  state_.rest_until(Clock::now() + strike.lasts);
  return connections.size() > DaemonUnderTest::kMostClients;
}

// The file has no name, so its space is free again however this ends.
bool FaultInjector::fill_disk(const PlannedFault& strike) {
  const Fd ballast = open_file(daemon_.disk(), O_TMPFILE | O_WRONLY);
  const uint64_t spare = strike.dice % 2 == 0 ? 0 : mix(strike.dice) % (8 * kMiB);
  uint64_t size = 0;
  std::optional<TimePoint> end;
  while (!state_.calm && (!end || Clock::now() < *end)) {
    struct statfs disk {};
    check(fstatfs(ballast.get(), &disk), "cannot measure", daemon_.disk());
    if (disk.f_type != TMPFS_MAGIC || disk.f_blocks * disk.f_bsize != DaemonUnderTest::kDiskSize) return false;
    const uint64_t room = disk.f_bavail * disk.f_bsize;
    if (room > spare) {
      const uint64_t more = std::min(room - spare, 32 * kMiB);
      if (fallocate(ballast.get(), 0, static_cast<off_t>(size), static_cast<off_t>(more)) == 0) {
        size += more;
        continue;
      }
      if (errno != ENOSPC && errno != EINTR) return false;
    }
    if (!end) end = Clock::now() + strike.lasts;
    state_.rest_until(Clock::now() + kTopUp);
  }
  return end.has_value();
}

}  // namespace sandpool::load::chaos
