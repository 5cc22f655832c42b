#include "guest/copies/process_memory.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/text.h"
#include "core/units.h"
#include "guest/proc.h"

namespace sandpool::guest {
namespace {

using Range = ProcessMemory::Range;

constexpr uint64_t kWord = sizeof(uint64_t);
constexpr uint64_t kPiece = 64 * kKiB;
/// glibc gives other threads than the first heaps of up to this size, each at a multiple of it.
constexpr uint64_t kArenaSize = 64 * kMiB;
/// So many zeros are taken for the end of what a process has used of a mapping.
constexpr uint64_t kLongestGap = 1 * kMiB;
/// In an entry of the page map: the page is in memory, or in swap.
constexpr uint64_t kPageExists = uint64_t{3} << 62;

/// Of a line such as "7f00-7f20 rw-p ...". Empty for any other.
Range range_in(std::string_view line) {
  const size_t dash = line.find_first_not_of("0123456789abcdef");
  if (dash == std::string_view::npos || line[dash] != '-') return {};
  return {leading_number(line, 16), leading_number(line.substr(dash + 1), 16)};
}

std::vector<std::string> addresses_in(const std::string& maps) {
  std::vector<std::string> ranges;
  for_each_line(maps, [&](std::string_view line) { ranges.emplace_back(line.substr(0, line.find(' '))); });
  return ranges;
}

}  // namespace

ProcessMemory::ProcessMemory(pid_t process) : process_(process), thread_(process), folder_(cat("/proc/", process)) {
  const auto take = [this](std::string_view line) {
    if (line.ends_with("/libc.so.6") || line.find("/libc-2.") != std::string_view::npos) has_glibc_ = true;
    if (line.find(" rw-p 00000000 00:00 0") == std::string_view::npos) return;
    (line.ends_with("[heap]") ? heap_ : mappings_).push_back(range_in(line));
  };
  for_each_line(folder_ + "/maps", take);
  for (const pid_t thread : mappings_.empty() ? threads_of(process) : std::vector<pid_t>()) {
    folder_ = cat("/proc/", process, "/task/", thread_ = thread);
    for_each_line(folder_ + "/maps", take);
    if (!mappings_.empty()) break;
  }
  page_map_ = Fd(open((folder_ + "/pagemap").c_str(), O_RDONLY | O_CLOEXEC));
}

ProcessMemory::Details ProcessMemory::details_of(const Range& mapping) {
  if (details_.empty()) {
    for_each_line(folder_ + "/smaps", [this](std::string_view line) {
      if (const Range range = range_in(line); range.size() > 0) details_.push_back({range.start});
      if (details_.empty()) return;
      if (line.starts_with("Rss:")) details_.back().resident = leading_number(trim(line.substr(4))) * kKiB;
      if (line.starts_with("VmFlags:")) details_.back().wiped_on_fork = line.find(" wf") != std::string_view::npos;
    });
  }
  const auto found = std::ranges::lower_bound(details_, mapping.start, {}, &Details::start);
  return found != details_.end() && found->start == mapping.start ? *found : Details();
}

bool ProcessMemory::is_wiped_on_fork(const Range& mapping) { return details_of(mapping).wiped_on_fork; }

bool ProcessMemory::calls_itself(pid_t number) const {
  if (number == process_) return true;
  const std::string numbers = line_after(folder_ + "/status", "NSpid:");
  if (!numbers.empty()) return numbers.ends_with(cat("\t", number));
  // gVisor does not tell. But the /proc that the process sees has it under that number.
  return addresses_in(cat(folder_, "/root/proc/", number, "/maps")) == addresses_in(folder_ + "/maps");
}

std::span<const uint64_t> ProcessMemory::copy(uint64_t address, uint64_t bytes) {
  static std::array<uint64_t, (kPiece + kOverlap) / kWord> buffer;
  const iovec here{buffer.data(), std::min(bytes, sizeof buffer)};
  const iovec there{reinterpret_cast<void*>(address), here.iov_len};  // NOLINT(performance-no-int-to-ptr)
  return {buffer.data(), std::max<ssize_t>(process_vm_readv(thread_, &here, 1, &there, 1, 0), 0) / kWord};
}

std::span<const uint64_t> ProcessMemory::read(uint64_t address, uint64_t bytes) {
  uint64_t entry = kPageExists;
  if (page_map_ && pread(page_map_.get(), &entry, kWord, static_cast<off_t>(address / kPage * kWord)) <= 0) return {};
  return (entry & kPageExists) != 0 ? copy(address, bytes) : std::span<const uint64_t>();
}

void ProcessMemory::write(uint64_t address, uint32_t value) const {
  const iovec here{&value, sizeof value};
  const iovec there{reinterpret_cast<void*>(address), sizeof value};  // NOLINT(performance-no-int-to-ptr)
  if (process_vm_writev(thread_, &here, 1, &there, 1, 0) < 0 && errno != ESRCH)
    check(-1, "cannot write to the memory of process", cat(process_));
}

// Most of a large process is data in mappings of their own. Where glibc's allocator is at work, those can be left out.
void ProcessMemory::search_small_blocks(const OnPiece& look) {
  for (const Range& range : heap_) search_present(range, look);
  for (const Range& mapping : mappings_) {
    if (has_glibc_ && !heap_.empty()) {
      search_arenas(mapping, look);
    } else if (page_map_ || details_of(mapping).resident >= mapping.size() / 4 * 3) {
      search_present(mapping, look);
    } else if (details_of(mapping).resident > 0) {
      search_ends(mapping, look);
    }
  }
}

// Such a heap starts with the address of its arena, which is near the start of the first one, a link, and its size.
void ProcessMemory::search_arenas(const Range& mapping, const OnPiece& look) {
  for (uint64_t start = (mapping.start + kArenaSize - 1) / kArenaSize * kArenaSize; start < mapping.end;
       start += kArenaSize) {
    const auto header = read(start, 3 * kWord);
    if (header.size() == 3 && header[0] > kArenaSize && header[0] % kArenaSize < kPage && header[2] <= kArenaSize)
      search_present({start, std::min(start + header[2], mapping.end)}, look);
  }
}

void ProcessMemory::search_present(const Range& range, const OnPiece& look) {
  if (!page_map_) return search_all(range, look);
  std::vector<uint64_t> entries(std::min<uint64_t>(range.size() / kPage, kPiece / kWord));
  Range run{range.start, range.start};
  while (run.end < range.end) {
    const uint64_t wanted = std::min<uint64_t>(entries.size(), (range.end - run.end) / kPage);
    const ssize_t got =
        pread(page_map_.get(), entries.data(), wanted * kWord, static_cast<off_t>(run.end / kPage * kWord));
    if (got <= 0) break;
    for (const uint64_t entry : std::span(entries).first(got / kWord)) {
      const bool exists = (entry & kPageExists) != 0;
      if (!exists && run.size() > 0) search_all(run, look);
      run.end += kPage;
      if (!exists) run.start = run.end;
    }
  }
  search_all(run, look);
}

// gVisor does not say which pages are there, and makes each one that is read. Allocators and stacks grow from an end.
void ProcessMemory::search_ends(const Range& mapping, const OnPiece& look) {
  uint64_t gap = 0;
  const auto search_piece = [&](uint64_t start) {
    const auto words = copy(start, std::min(kPiece + kOverlap, mapping.end - start));
    gap = std::ranges::any_of(words, [](uint64_t word) { return word != 0; }) ? 0 : gap + kPiece;
    look(start, words);
  };
  Range left = mapping;
  for (; left.start < left.end && gap < kLongestGap; left.start += kPiece) search_piece(left.start);
  for (gap = 0; left.start < left.end && gap < kLongestGap;) search_piece(left.end -= std::min(kPiece, left.size()));
}

void ProcessMemory::search_all(const Range& range, const OnPiece& look) {
  for (uint64_t start = range.start; start < range.end; start += kPiece)
    look(start, copy(start, std::min(kPiece + kOverlap, range.end - start)));
}

}  // namespace sandpool::guest
