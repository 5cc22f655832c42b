// The private memory of another process, which must be stopped. Reading it makes no page that it had not touched.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "core/fd.h"

namespace sandpool::guest {

class ProcessMemory {
 public:
  static constexpr uint64_t kPage = 4096;
  /// Neighbouring pieces of a search share this many bytes, so that nothing smaller is cut in two.
  static constexpr uint64_t kOverlap = 128;

  struct Range {
    uint64_t start = 0;
    uint64_t end = 0;

    uint64_t size() const { return end - start; }
  };
  using OnPiece = std::function<void(uint64_t address, std::span<const uint64_t> words)>;

  /// One that has ended has no memory.
  explicit ProcessMemory(pid_t process);

  /// Those that are private, writable and of no file, apart from the heap.
  const std::vector<Range>& mappings() const { return mappings_; }
  /// Whether the process asked for this one to be zeros in its children, with MADV_WIPEONFORK.
  bool is_wiped_on_fork(const Range& mapping);
  /// Whether `getpid` gives it that number, which differs from the agent's for it in a namespace.
  bool calls_itself(pid_t number) const;

  /// Shows all the memory that may hold a small block from `malloc`.
  void search_small_blocks(const OnPiece& look);
  /// Empty if nothing is there. It is valid until the next read, and holds at most one piece of a search.
  std::span<const uint64_t> read(uint64_t address, uint64_t bytes);
  /// Throws Failure, unless the process has ended.
  void write(uint64_t address, uint32_t value) const;

 private:
  struct Details {
    uint64_t start = 0;
    uint64_t resident = 0;
    bool wiped_on_fork = false;
  };

  /// The first call is slow.
  Details details_of(const Range& mapping);
  std::span<const uint64_t> copy(uint64_t address, uint64_t bytes);
  void search_arenas(const Range& mapping, const OnPiece& look);
  void search_present(const Range& range, const OnPiece& look);
  void search_ends(const Range& mapping, const OnPiece& look);
  void search_all(const Range& range, const OnPiece& look);

  pid_t process_;
  /// A thread that has not ended, as the first may have.
  pid_t thread_;
  std::string folder_;
  std::vector<Range> mappings_;
  std::vector<Range> heap_;
  bool has_glibc_ = false;
  std::vector<Details> details_;
  /// Which pages are there. gVisor has no such file.
  Fd page_map_;
};

}  // namespace sandpool::guest
