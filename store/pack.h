// A file of pages, compressed in small frames, with a hash for each page. All of this blocks.
#pragma once

#include <vector>

#include "core/fd.h"
#include "store/hash.h"

struct ZSTD_CCtx_s;

namespace sandpool::store {

inline constexpr size_t kFramePages = 16;

class PackWriter {
 public:
  /// Without `compress`, it is faster to read.
  PackWriter(std::string path, bool compress);

  void add(std::string_view page, const Hash& hash);
  /// Returns the digest of its index, once the file is on the disk.
  std::string finish();

 private:
  void end_frame();

  std::string path_;
  Fd file_;
  std::shared_ptr<ZSTD_CCtx_s> compressor_;
  std::string frame_;
  std::string packed_;
  uint64_t size_ = 0;
  std::vector<uint64_t> ends_;
  std::vector<Hash> hashes_;
};

/// Throws `corrupt` for anything that is missing or does not match its hash.
class Pack {
 public:
  Pack(std::string path, std::string_view digest);

  const Hash& hash_at(uint64_t slot) const;
  /// As many of the pages from `slot` on as its frame has. Valid until the next call.
  std::string_view pages_from(uint64_t slot);
  /// Gives back the space of the frames whose bit is not set.
  void keep_only(std::string_view frames) const;

 private:
  [[noreturn]] void fail(std::string_view how) const;
  uint64_t start_of(size_t frame) const;

  std::string path_;
  Fd file_;
  std::vector<uint64_t> ends_;
  std::vector<Hash> hashes_;
  size_t loaded_ = SIZE_MAX;
  std::string frame_;
};

}  // namespace sandpool::store
