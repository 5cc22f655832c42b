#include "guest/channel/lane.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <memory>

#include "core/error.h"
#include "core/text.h"

namespace sandpool::guest {
namespace {

namespace wire = protocol::guest;

constexpr Millis kIdle{1000};
constexpr size_t kHugePage = 2 * kMiB;
/// MADV_COLLAPSE, which makes a huge page even though the guest has them turned off.
constexpr int kCollapse = 25;

bool takes_one_piece(const Fd& device) {
  struct stat status {};
  if (fstat(device.get(), &status) != 0 || !S_ISBLK(status.st_mode)) return false;
  return read_text(cat("/sys/dev/block/", major(status.st_rdev), ":", minor(status.st_rdev), "/queue/max_segments")) ==
         "1\n";
}

size_t whole_blocks(size_t size) { return (size + kBlock - 1) / kBlock * kBlock; }

void require_whole(ssize_t moved, size_t size) {
  if (check(moved, "cannot use the lane") != static_cast<ssize_t>(whole_blocks(size)))
    throw Failure(Code::io_error, "the lane has been cut short; acquire another sandbox");
}

}  // namespace

bool bypass_cache(int fd, bool bypass) { return fcntl(fd, F_SETFL, bypass ? O_DIRECT : 0) == 0 && bypass; }

// The buffers take memory only while they are in use.
Lane::Lane(Fd device) : device_(std::move(device)), one_piece_(takes_one_piece(device_)) {
  size_t size = 2 * wire::kLaneSlot + kHugePage;
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) check(-1, "cannot map the lane's buffers");
  buffers_ = static_cast<char*>(std::align(kHugePage, 2 * wire::kLaneSlot, start, size));
}

// If the guest has no huge page to spare, the transfer only takes more requests.
void Lane::make_contiguous(char* buffer, size_t size) {
  for (char* page = buffer; one_piece_ && page + kHugePage / 2 <= buffer + size; page += kHugePage) {
    if (!contiguous_.insert(page).second) continue;
    *static_cast<volatile char*>(page) = *page;  // the kernel needs one small page to start from
    madvise(page, kHugePage, kCollapse);
  }
}

std::string_view Lane::load(const wire::LanePiece& piece) {
  const size_t size = std::min(piece.bytes, wire::kLaneSlot);
  make_contiguous(buffers_, size);
  require_whole(pread(device_.get(), buffers_, whole_blocks(size), static_cast<off_t>(piece.slot * wire::kLaneSlot)),
                size);
  loaded_ = true;
  return {buffers_, size};
}

void Lane::unload() {
  if (std::exchange(loaded_, false)) release_when_idle();
}

void Lane::release_when_idle() {
  idle_.after(kIdle, [this] {
    if (!loaded_) madvise(buffers_, wire::kLaneSlot, MADV_DONTNEED);
    madvise(outgoing().data(), wire::kLaneSlot, MADV_DONTNEED);
    contiguous_.clear();
  });
}

bool Lane::has_free_slot() const { return used_by(0); }
bool Lane::used_by(uint64_t call) const { return std::ranges::count(senders_, call) > 0; }

uint64_t Lane::store(uint64_t call, size_t size) {
  const size_t index = std::ranges::find(senders_, 0) - senders_.begin();
  const uint64_t slot = wire::kSlotsEachWay + index;
  make_contiguous(outgoing().data(), size);
  require_whole(
      pwrite(device_.get(), outgoing().data(), whole_blocks(size), static_cast<off_t>(slot * wire::kLaneSlot)), size);
  senders_.at(index) = call;
  release_when_idle();
  return slot;
}

}  // namespace sandpool::guest
