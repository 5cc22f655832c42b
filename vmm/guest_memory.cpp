#include "vmm/guest_memory.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include <algorithm>
#include <bit>
#include <cinttypes>
#include <cstdio>

#include "core/error.h"
#include "core/text.h"
#include "io/child.h"
#include "io/files.h"

namespace sandpool::vmm {
namespace {

struct Mapping {
  uint64_t offset;
  uint64_t address;
  uint64_t size;
};

std::vector<Mapping> mappings_of(pid_t pid, MappedFile file) {
  std::vector<Mapping> found;
  const std::string maps = read_text(cat("/proc/", pid, "/maps"));
  for (const std::string_view line : split(maps, '\n')) {
    uint64_t start = 0;
    uint64_t end = 0;
    uint64_t offset = 0;
    uint64_t inode = 0;
    if (line.find("/memfd:") != std::string_view::npos &&
        std::sscanf(std::string(line).c_str(), "%" SCNx64 "-%" SCNx64 " %*s %" SCNx64 " %*s %" SCNu64, &start, &end,
                    &offset, &inode) == 4 &&
        inode == file.inode)
      found.push_back({offset, start, end - start});
  }
  std::ranges::sort(found, {}, &Mapping::offset);
  uint64_t covered = 0;
  for (const Mapping& mapping : found) covered = mapping.offset == covered ? covered + mapping.size : UINT64_MAX;
  if (covered != file.size) throw Failure(Code::unsupported, "its VMM does not map the guest's memory as expected");
  return found;
}

/// Gathers scattered pages of another process, and passes them on in order.
class PageCopier {
 public:
  PageCopier(store::PartSink& sink, const GuestMemory& memory, const Mapping& mapping)
      : sink_(sink), memory_(memory), mapping_(mapping) {}

  void add(uint64_t address) {
    if (ranges_.empty() || address != next_) ranges_.push_back({std::bit_cast<void*>(address), 0});
    ranges_.back().iov_len += kPageSize;
    next_ = address + kPageSize;
    if ((size_ += kPageSize) == store::kBatchSize) flush();
  }

  void flush() {
    const size_t size = std::exchange(size_, 0);
    if (read_ranges(size) != size) throw Failure(Code::io_error, "its VMM's memory was cut short");
    std::string_view rest = buffer_;
    for (const iovec& range : ranges_) {
      sink_.add(mapping_.offset + std::bit_cast<uint64_t>(range.iov_base) - mapping_.address,
                rest.substr(0, range.iov_len));
      rest.remove_prefix(range.iov_len);
    }
    ranges_.clear();
  }

 private:
  // The one call is faster. But Yama may allow it only to the process's ancestors, and the daemon is none.
  size_t read_ranges(size_t size) {
    const iovec local{buffer_.data(), size};
    if (!file_) {
      const ssize_t got = process_vm_readv(memory_.pid, &local, 1, ranges_.data(), ranges_.size(), 0);
      if (got >= 0 || errno != EPERM) return check(got, "cannot read its VMM's memory");
      file_ = memory_.open();
    }
    size_t got = 0;
    for (const iovec& range : ranges_)
      got += read_at(file_, std::bit_cast<uint64_t>(range.iov_base), {&buffer_[got], range.iov_len}, "its VMM's memory")
                 .size();
    return got;
  }

  store::PartSink& sink_;
  const GuestMemory& memory_;
  Fd file_;
  Mapping mapping_;
  std::vector<iovec> ranges_;
  uint64_t next_ = 0;
  size_t size_ = 0;
  std::string buffer_ = std::string(store::kBatchSize, '\0');
};

/// An entry of /proc/PID/pagemap.
struct PageState {
  uint64_t bits;

  bool has(int bit) const { return (bits >> bit & 1) != 0; }
  bool present() const { return has(63); }
  /// A page of a private map stops belonging to the file when it is first written. It may then be swapped out.
  bool changed() const { return (present() || has(62)) && !has(61); }
  /// Another process has it too, so this one has not written to it since it was forked.
  bool inherited() const { return changed() && present() && !has(56); }
};

/// In rising order.
void for_each_page(pid_t pid, const Mapping& mapping, const auto& visit) {
  const Fd pagemap = open_file(cat("/proc/", pid, "/pagemap"), O_RDONLY);
  std::vector<PageState> states;
  for (uint64_t address = mapping.address; address < mapping.address + mapping.size;) {
    states.resize(std::min<uint64_t>(16384, (mapping.address + mapping.size - address) / kPageSize));
    const std::span bytes(reinterpret_cast<char*>(states.data()), states.size() * sizeof(PageState));
    if (read_at(pagemap, address / kPageSize * sizeof(PageState), bytes, "a page map").size() < bytes.size())
      throw Failure(Code::sandbox_lost, "its VMM has ended");
    for (const PageState state : states) visit(std::exchange(address, address + kPageSize), state);
  }
}

}  // namespace

// process_vm_readv would give the process a copy of its own of each page.
PageAddresses read_inherited_memory(store::PartSink& sink, const GuestMemory& guest) {
  const pid_t pid = guest.pid;
  const MappedFile file = guest.file;
  // In a map with this flag, KSM may also share a page that has been written.
  if (read_text(cat("/proc/", pid, "/smaps")).find(" mg ") != std::string::npos) return {};
  sink.begin(store::kMemoryFile, file.size, store::PartSink::Rest::unchanged);
  const Fd memory = guest.open();
  std::string buffer(store::kBatchSize, '\0');
  PageAddresses found;
  for (const Mapping& mapping : mappings_of(pid, file)) {
    std::vector<io::Extent> runs;
    for_each_page(pid, mapping, [&](uint64_t address, PageState state) {
      if (!state.inherited()) return;
      found.push_back(address);
      if (runs.empty() || runs.back().end != address || address - runs.back().start == store::kBatchSize)
        runs.push_back({address, address});
      runs.back().end += kPageSize;
    });
    for (const auto [start, end] : runs) {
      const std::string_view pages = read_at(memory, start, {buffer.data(), end - start}, "its VMM's memory");
      if (pages.size() < end - start) throw Failure(Code::sandbox_lost, "its VMM has ended");
      sink.add(mapping.offset + start - mapping.address, pages);
    }
  }
  std::ranges::sort(found);
  return found;
}

void read_changed_memory(store::PartSink& sink, const Fd& process, const GuestMemory& memory,
                         const PageAddresses& inherited) {
  sink.begin(store::kMemoryFile, memory.file.size, store::PartSink::Rest::unchanged);
  for (const Mapping& mapping : mappings_of(memory.pid, memory.file)) {
    PageCopier copier(sink, memory, mapping);
    for_each_page(memory.pid, mapping, [&](uint64_t address, PageState state) {
      if (state.changed() && !(state.inherited() && std::ranges::binary_search(inherited, address)))
        copier.add(address);
    });
    copier.flush();
  }
  if (!io::signal_process(process, 0)) throw Failure(Code::sandbox_lost, "its VMM has ended");
}

}  // namespace sandpool::vmm
