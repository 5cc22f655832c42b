#include "guest/commands/meter.h"

#include <fcntl.h>

#include <algorithm>

#include "core/text.h"
#include "guest/copies/hold.h"
#include "guest/counters.h"
#include "guest/network/name_server.h"
#include "guest/proc.h"

namespace sandpool::guest {
namespace {

/// A short command pays for no sample, unless samples are all that there is.
constexpr Millis kFirstSample{100};
constexpr Millis kLongestBetweenSamples{1000};
/// So samples take at most a twenty-fifth of the time.
constexpr int kRestPerSample = 25;
constexpr size_t kMostSampled = 256;
constexpr Millis kClockTick{10};
constexpr uint64_t kPage = 4 * kKiB;

std::vector<uint64_t> numbers_in(pid_t process, const char* file) {
  const std::string line = line_after(cat("/proc/", process, "/", file), "");
  std::vector<uint64_t> numbers;
  for (const std::string_view word : split(std::string_view(line).substr(line.rfind(')') + 1), ' '))
    numbers.push_back(leading_number(word));
  numbers.resize(16);
  return numbers;
}

Millis to_millis(const timeval& time) { return Millis(time.tv_sec * 1000 + (time.tv_usec + 500) / 1000); }

}  // namespace

Meter::Meter() : refused_before_(refused_count()) {}

void Meter::restart(const Cgroup& cgroup, bool never_reaped) {
  cgroup_ = &cgroup;
  if (!(never_reaped_ = never_reaped)) return;
  began_ = Timeout::now();
  refused_before_ = refused_count();
  // A write makes it start over, for this descriptor.
  kernels_peak_ = cgroup.open_setting("memory.peak", O_RDWR);
  if (kernels_peak_ && write(kernels_peak_.get(), "0", 1) < 0) kernels_peak_.reset();
  sample();
  earlier_cpu_ = cpu_;
  if (samples_) sample_now_and_then();
}

void Meter::sample_now_and_then() {
  samples_ = true;
  if (cgroup_ != nullptr) await_sample(never_reaped_ && !kernels_peak_ ? Millis(0) : kFirstSample);
}

void Meter::await_sample(Clock::duration least) {
  const Clock::duration usual = std::min<Clock::duration>((Timeout::now() - began_) / 16, kLongestBetweenSamples);
  timer_.after(std::chrono::ceil<Millis>(std::max(least, usual)), [this] {
    const TimePoint before = Clock::now();
    sample();
    await_sample(std::max<Clock::duration>(kRestPerSample * (Clock::now() - before),
                                           never_reaped_ && !kernels_peak_ ? Millis(0) : kFirstSample));
  });
}

// The files that processes have mapped are mostly the same ones, so they count once.
void Meter::sample() {
  if (cgroup_ == nullptr) return;
  std::vector<pid_t> members = cgroup_->members();
  members.resize(std::min(members.size(), kMostSampled));
  uint64_t ticks = 0;
  uint64_t own_pages = 0;
  uint64_t file_pages = 0;
  for (const pid_t member : members) {
    const std::vector<uint64_t> stat = numbers_in(member, "stat");
    ticks += stat[12] + stat[13] + stat[14] + stat[15];  // with the children that it has waited for
    const std::vector<uint64_t> pages = numbers_in(member, "statm");
    own_pages += pages[1] - std::min(pages[1], pages[2]);
    file_pages = std::max(file_pages, pages[2]);
  }
  cpu_ = std::max<Millis>(cpu_, ticks * kClockTick);
  memory_ = std::max(memory_, (own_pages + file_pages) * kPage);
}

// Without the cgroup's own peak, only this catches a process that came and went between two samples.
void Meter::ask_shell(pid_t shell, uint64_t& record) {
  if (kernels_peak_) return;
  const uint64_t most = usage_so_far(shell).ru_maxrss * kKiB;
  if (most > record) memory_ = std::max(memory_, record = most);
}

protocol::Usage Meter::finish(const rusage& reaped) {
  const Millis duration = std::chrono::round<Millis>(Timeout::now() - began_);
  timer_.cancel();
  if (kernels_peak_) {  // what is still there, such as the cache of files, was not the processes' own
    const uint64_t peak = counter(kernels_peak_).value_or(0);
    const uint64_t left = counter(cgroup_->open_setting("memory.current", O_RDONLY)).value_or(peak);
    memory_ = std::max(memory_, peak - std::min(peak, left));
  }
  kernels_peak_.reset();
  cgroup_ = nullptr;
  return {duration, std::max(cpu_ - earlier_cpu_, to_millis(reaped.ru_utime) + to_millis(reaped.ru_stime)),
          std::max<uint64_t>(memory_, reaped.ru_maxrss * kKiB), refused_since(refused_before_)};
}

}  // namespace sandpool::guest
