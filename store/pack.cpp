#include "store/pack.h"

#include <fcntl.h>
#include <unistd.h>
#include <zstd.h>

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/text.h"
#include "store/parts.h"

namespace sandpool::store {
namespace {

constexpr std::string_view kPackMagic = "sandpool pack 1\n";
constexpr size_t kFrameSize = kFramePages * kPageSize;

template <class T>
std::string_view raw(const std::vector<T>& items) {
  return {reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T)};
}

}  // namespace

PackWriter::PackWriter(std::string path, bool compress)
    : path_(std::move(path)),
      file_(open_file(path_, O_WRONLY | O_CREAT | O_EXCL)),
      compressor_(compress ? ZSTD_createCCtx() : nullptr, ZSTD_freeCCtx),
      packed_(kFrameSize, '\0'),
      size_(kPackMagic.size()) {
  write_all(file_.get(), kPackMagic, path_);
}

void PackWriter::add(std::string_view page, const Hash& hash) {
  hashes_.push_back(hash);
  if ((frame_ += page).size() == kFrameSize) end_frame();
}

// A frame that would not shrink is left as it is, which its size shows.
void PackWriter::end_frame() {
  std::string_view stored = frame_;
  if (compressor_) {
    const size_t size =
        ZSTD_compressCCtx(compressor_.get(), packed_.data(), frame_.size() - 1, frame_.data(), frame_.size(), 1);
    if (ZSTD_isError(size) == 0) stored = {packed_.data(), size};
  }
  write_all(file_.get(), stored, path_);
  ends_.push_back(size_ += stored.size());
  frame_.clear();
}

std::string PackWriter::finish() {
  if (!frame_.empty()) end_frame();
  const std::string index = cat(raw(ends_), raw(hashes_), raw(std::vector<uint64_t>{hashes_.size()}));
  write_all(file_.get(), index, path_);
  check(fsync(file_.get()), "cannot write", path_);
  return hex(hash_of(index).bytes());
}

Pack::Pack(std::string path, std::string_view digest) : path_(std::move(path)) {
  if (access(path_.c_str(), F_OK) != 0 && errno == ENOENT) fail("is missing");
  file_ = open_file(path_, O_RDONLY);
  const uint64_t size = size_of(file_);
  std::string index(kPackMagic.size(), '\0');
  if (read_at(file_, 0, index, path_) != kPackMagic) fail("is not a pack of this format");
  uint64_t pages = 0;
  read_at(file_, size - sizeof pages, {reinterpret_cast<char*>(&pages), sizeof pages}, path_);
  const uint64_t frames = (pages + kFramePages - 1) / kFramePages;
  const uint64_t index_size = frames * sizeof(uint64_t) + pages * sizeof(Hash) + sizeof pages;
  if (pages == 0 || pages > size || index_size > size) fail("is cut short or damaged");
  index.resize(index_size);
  if (hex(hash_of(read_at(file_, size - index_size, index, path_)).bytes()) != digest)
    fail("is cut short, damaged or another checkpoint's");
  ends_.resize(frames);
  hashes_.resize(pages);
  std::memcpy(ends_.data(), index.data(), raw(ends_).size());
  std::memcpy(hashes_.data(), &index[raw(ends_).size()], raw(hashes_).size());
  if (ends_.front() < kPackMagic.size() || !std::ranges::is_sorted(ends_) || ends_.back() > size - index_size)
    fail("is cut short or damaged");
}

void Pack::fail(std::string_view how) const { throw Failure(Code::corrupt, cat(path_, " ", how)); }

uint64_t Pack::start_of(size_t frame) const { return frame == 0 ? kPackMagic.size() : ends_.at(frame - 1); }

const Hash& Pack::hash_at(uint64_t slot) const {
  if (slot >= hashes_.size()) fail("lacks a page");
  return hashes_[slot];
}

std::string_view Pack::pages_from(uint64_t slot) {
  hash_at(slot);
  if (const size_t frame = slot / kFramePages; frame != loaded_) {
    loaded_ = SIZE_MAX;
    const size_t first = frame * kFramePages;
    frame_.resize(std::min(kFramePages, hashes_.size() - first) * kPageSize);
    const size_t stored = std::min(ends_[frame] - start_of(frame), frame_.size());
    if (stored == frame_.size()) {
      read_at(file_, start_of(frame), frame_, path_);
    } else {
      thread_local const std::shared_ptr<ZSTD_DCtx> decompressor(ZSTD_createDCtx(), ZSTD_freeDCtx);
      std::string packed(stored, '\0');
      read_at(file_, start_of(frame), packed, path_);
      if (ZSTD_decompressDCtx(decompressor.get(), frame_.data(), frame_.size(), packed.data(), stored) != frame_.size())
        fail("has a damaged frame");
    }
    for (size_t i = 0; i * kPageSize < frame_.size(); ++i) {
      if (hash_of({&frame_[i * kPageSize], kPageSize}) != hashes_[first + i])
        fail("has a page that fails its checksum");
    }
    loaded_ = frame;
  }
  return std::string_view(frame_).substr(slot % kFramePages * kPageSize);
}

// A file system that cannot punch holes only keeps the frames until the whole pack goes.
void Pack::keep_only(std::string_view frames) const {
  const Fd writable = open_file(path_, O_WRONLY);
  const auto used = [&](size_t frame) {
    return frame / 8 < frames.size() && (frames[frame / 8] >> frame % 8 & 1) != 0;
  };
  for (size_t first = 0, frame = 0; frame <= ends_.size(); ++frame) {
    if (frame < ends_.size() && !used(frame)) continue;
    const auto from = static_cast<off_t>((start_of(first) + kPageSize - 1) / kPageSize * kPageSize);
    const auto to = static_cast<off_t>(start_of(frame) / kPageSize * kPageSize);
    if (from < to && lseek(writable.get(), from, SEEK_DATA) < to)
      fallocate(writable.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, from, to - from);
    first = frame + 1;
  }
}

}  // namespace sandpool::store
