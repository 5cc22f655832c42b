#include "guest/lane.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "core/error.h"

namespace sandpool::guest {
namespace {

namespace wire = protocol::guest;

constexpr Millis kIdle{1000};

size_t whole_blocks(size_t size) { return (size + kBlock - 1) / kBlock * kBlock; }

void require_whole(ssize_t moved, size_t size) {
  if (check(moved, "cannot use the lane") != static_cast<ssize_t>(whole_blocks(size)))
    throw Failure(Code::io_error, "the lane has been cut short; acquire another sandbox");
}

}  // namespace

bool bypass_cache(int fd, bool bypass) { return fcntl(fd, F_SETFL, bypass ? O_DIRECT : 0) == 0 && bypass; }

// The buffers take memory only while they are in use.
Lane::Lane(Fd device)
    : device_(std::move(device)),
      buffers_(static_cast<char*>(
          mmap(nullptr, 2 * wire::kLaneSlot, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))) {
  if (buffers_ == MAP_FAILED) check(-1, "cannot map the lane's buffers");
}

std::string_view Lane::load(const wire::LanePiece& piece) {
  const size_t size = std::min(piece.bytes, wire::kLaneSlot);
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
  });
}

bool Lane::has_free_slot() const { return used_by(0); }
bool Lane::used_by(uint64_t call) const { return std::ranges::count(senders_, call) > 0; }

uint64_t Lane::store(uint64_t call, size_t size) {
  const size_t index = std::ranges::find(senders_, 0) - senders_.begin();
  const uint64_t slot = wire::kSlotsEachWay + index;
  require_whole(
      pwrite(device_.get(), outgoing().data(), whole_blocks(size), static_cast<off_t>(slot * wire::kLaneSlot)), size);
  senders_.at(index) = call;
  release_when_idle();
  return slot;
}

}  // namespace sandpool::guest
