#include "store/unpack/unpack.h"

#include <archive.h>
#include <archive_entry.h>

#include "core/text.h"
#include "store/hash.h"

namespace sandpool::store {
namespace {

constexpr size_t kTrailerSize = kTrailerStart.size() + sizeof(Hash);

class ArchiveReader {
 public:
  explicit ArchiveReader(const ByteSource& from) : from_(from) {
    // A library that was built without zstd would run a program for it, and says so with a warning.
    if (archive_read_support_filter_zstd(archive_.get()) != ARCHIVE_OK)
      throw Failure(Code::internal, "this build's libarchive cannot read zstd");
    archive_read_support_format_tar(archive_.get());
    if (archive_read_open(archive_.get(), this, nullptr, on_input, nullptr) != ARCHIVE_OK) refuse_as_foreign();
  }

  bool next() { return succeeded(archive_read_next_header(archive_.get(), &entry_)); }

  std::string_view name() const {
    return archive_entry_pathname(entry_) != nullptr ? archive_entry_pathname(entry_) : "";
  }
  uint64_t size() const { return archive_entry_size(entry_); }

  /// The entry's next piece that is not a hole, or an empty one at its end.
  std::pair<uint64_t, std::string_view> piece() {
    const void* bytes = nullptr;
    size_t length = 0;
    int64_t offset = 0;
    while (length == 0) {
      if (!succeeded(archive_read_data_block(archive_.get(), &bytes, &length, &offset))) return {};
    }
    return {static_cast<uint64_t>(offset), {static_cast<const char*>(bytes), length}};
  }

  void check_trailer() {
    const uint64_t limit = received_ + 1 * kMiB;
    while (received_ < limit && !fill().empty()) {
    }
    if (held_ != cat(kTrailerStart, hasher_.result().bytes())) refuse_as_damaged("it fails its checksum");
  }

 private:
  bool succeeded(int code) const {
    const char* why = archive_error_string(archive_.get());
    if (code != ARCHIVE_OK && code != ARCHIVE_EOF) refuse_as_damaged(why != nullptr ? why : "it cannot be read");
    return code == ARCHIVE_OK;
  }

  /// The last bytes that have come are held back, as they may be the trailer. Empty at the end.
  std::string_view fill() {
    size_t size = held_.copy(buffer_.data(), held_.size());
    for (size_t got = 1; got > 0 && size <= kTrailerSize; size += got) got = from_(std::span(buffer_).subspan(size));
    const std::string_view passed(buffer_.data(), size - std::min(size, kTrailerSize));
    held_ = buffer_.substr(passed.size(), size - passed.size());
    hasher_.add(passed);
    received_ += passed.size();
    return passed;
  }

  static la_ssize_t on_input(archive* /*in*/, void* self, const void** bytes) {
    const std::string_view piece = static_cast<ArchiveReader*>(self)->fill();
    *bytes = piece.data();
    return std::ssize(piece);
  }

  const ByteSource& from_;
  Hasher hasher_;
  std::string buffer_ = std::string(256 * kKiB, '\0');
  std::string held_;
  uint64_t received_ = 0;
  archive_entry* entry_ = nullptr;
  std::shared_ptr<archive> archive_{archive_read_new(), archive_read_free};
};

}  // namespace

// Names, sizes and order are for the stream's reader to judge.
bool unpack(const ByteSource& from, const std::function<void(std::string_view)>& to) {
  using Kind = RecordHead::Kind;
  try {
    ArchiveReader in(from);
    while (in.next()) {
      to(stream_record(Kind::entry, in.size(), in.name().substr(0, kLongestRecordText)));
      for (auto piece = in.piece(); !piece.second.empty(); piece = in.piece()) {
        for (size_t at = 0; at < piece.second.size(); at += kLargestPiece)
          to(stream_record(Kind::piece, piece.first + at, piece.second.substr(at, kLargestPiece)));
      }
    }
    in.check_trailer();
  } catch (const std::exception& exception) {
    const Error error = to_error(exception);
    to(stream_record(Kind::error, static_cast<uint64_t>(error.code), error.message.substr(0, kLongestRecordText)));
    return false;
  }
  to(stream_record(Kind::end));
  return true;
}

}  // namespace sandpool::store
