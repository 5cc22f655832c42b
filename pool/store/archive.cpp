#include "pool/store/archive.h"

#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <unistd.h>

#include "core/config.h"
#include "core/error.h"
#include "core/text.h"
#include "pool/store/draft.h"
#include "protocol/codec.h"

namespace sandpool::pool::store {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kHeaderEntry = "sandpool-checkpoint";
constexpr std::string_view kPartsFolder = "parts/";
constexpr std::string_view kFilesFolder = "files/";
/// A frame that zstd skips, of 16 bytes: the hash of all that comes before it.
constexpr std::string_view kTrailerStart = "\x50\x2a\x4d\x18\x10\0\0\0"sv;
constexpr size_t kTrailerSize = kTrailerStart.size() + sizeof(Hash);
constexpr size_t kMostEntries = 32;
constexpr uint64_t kLargestEntry = 2048 * kGiB;
constexpr size_t kLargestHeader = 8 * kMiB;

struct Header {
  uint64_t format = kFormat;
  Record record;
  Hardware hardware;

  void fields(auto& v) {
    v.required("format", format);
    v.required("record", record);
    v.required("hardware", hardware);
  }
};

class ArchiveWriter {
 public:
  explicit ArchiveWriter(const Fd& to) : to_(to) {
    archive* out = archive_.get();
    require(archive_write_set_format_pax(out) == ARCHIVE_OK && archive_write_add_filter_zstd(out) == ARCHIVE_OK &&
            archive_write_set_filter_option(out, "zstd", "compression-level", "1") == ARCHIVE_OK &&
            archive_write_set_bytes_per_block(out, 0) == ARCHIVE_OK &&
            archive_write_open(out, this, nullptr, on_output, nullptr) == ARCHIVE_OK);
  }

  ArchiveWriter(const ArchiveWriter&) = delete;
  ArchiveWriter& operator=(const ArchiveWriter&) = delete;
  /// The library would pad and end an archive that was left unfinished.
  ~ArchiveWriter() {
    abandoned_ = true;
    archive_.reset();
  }

  void begin(const std::string& name, uint64_t size, const std::vector<Run>& runs = {}) {
    const std::shared_ptr<archive_entry> entry(archive_entry_new(), archive_entry_free);
    archive_entry_set_pathname(entry.get(), name.c_str());
    archive_entry_set_mode(entry.get(), AE_IFREG | 0600);
    archive_entry_set_size(entry.get(), static_cast<int64_t>(size));
    for (const Run& run : runs) {
      const uint64_t start = run.page * vmm::kPageSize;
      archive_entry_sparse_add_entry(entry.get(), static_cast<int64_t>(start),
                                     static_cast<int64_t>(std::min(run.end() * vmm::kPageSize, size) - start));
    }
    require(archive_write_header(archive_.get(), entry.get()) == ARCHIVE_OK);
    at_ = 0;
  }

  void add(std::string_view data) {
    require(archive_write_data(archive_.get(), data.data(), data.size()) == std::ssize(data));
    at_ += data.size();
  }

  /// The writer must be given a hole's zeros, though it leaves them out.
  void skip_to(uint64_t offset) {
    while (at_ < offset) add(std::string_view(zeros_).substr(0, offset - at_));
  }

  void finish() {
    require(archive_write_close(archive_.get()) == ARCHIVE_OK);
    write_all(to_.get(), cat(kTrailerStart, hasher_.result().bytes()), "the archive");
  }

 private:
  static la_ssize_t on_output(archive* /*out*/, void* self, const void* bytes, size_t size) {
    auto& writer = *static_cast<ArchiveWriter*>(self);
    if (writer.abandoned_) return -1;
    const ssize_t written = TEMP_FAILURE_RETRY(write(writer.to_.get(), bytes, size));
    if (written > 0) writer.hasher_.add({static_cast<const char*>(bytes), static_cast<size_t>(written)});
    return written;
  }

  void require(bool succeeded) const {
    const char* why = archive_error_string(archive_.get());
    if (!succeeded)
      throw Failure(Code::io_error, cat("cannot write the archive: ", why != nullptr ? why : "its reader has gone"));
  }

  const Fd& to_;
  Hasher hasher_;
  bool abandoned_ = false;
  uint64_t at_ = 0;
  std::string zeros_ = std::string(1 * kMiB, '\0');
  std::shared_ptr<archive> archive_{archive_write_new(), archive_write_free};
};

class ArchiveReader {
 public:
  explicit ArchiveReader(const Fd& from) : from_(from) {
    archive_read_support_filter_zstd(archive_.get());
    archive_read_support_format_tar(archive_.get());
    if (archive_read_open(archive_.get(), this, nullptr, on_input, nullptr) != ARCHIVE_OK || !next() ||
        name() != kHeaderEntry)
      throw Failure(Code::corrupt, "the file does not start as a sandpool checkpoint does; give one that was exported");
  }

  [[noreturn]] static void fail(std::string_view how) {
    throw Failure(Code::corrupt,
                  cat("the file is cut short or damaged (", printable(how), "); export or copy it again"));
  }

  bool next() {
    if (!succeeded(archive_read_next_header(archive_.get(), &entry_))) return false;
    if (++entries_ > kMostEntries || size() > kLargestEntry) fail("it holds too much");
    at_ = 0;
    return true;
  }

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

  std::string_view dense_piece() {
    const auto [offset, bytes] = piece();
    if (!bytes.empty() && offset != std::exchange(at_, at_ + bytes.size())) fail("a file has a hole");
    return bytes;
  }

  void check_trailer() {
    const uint64_t limit = received_ + 1 * kMiB;
    while (received_ < limit && !fill().empty()) {
    }
    if (held_ != cat(kTrailerStart, hasher_.result().bytes())) fail("it fails its checksum");
  }

 private:
  bool succeeded(int code) const {
    const char* why = archive_error_string(archive_.get());
    if (code != ARCHIVE_OK && code != ARCHIVE_EOF) fail(why != nullptr ? why : "it cannot be read");
    return code == ARCHIVE_OK;
  }

  /// The last bytes that have come are held back, as they may be the trailer. Empty at the end.
  std::string_view fill() {
    buffer_ = held_;
    for (ssize_t got = 1; got > 0 && buffer_.size() <= kTrailerSize;) {
      const size_t had = buffer_.size();
      buffer_.resize(256 * kKiB);
      got = TEMP_FAILURE_RETRY(read(from_.get(), &buffer_[had], buffer_.size() - had));
      buffer_.resize(had + std::max<ssize_t>(got, 0));
    }
    const std::string_view passed(buffer_.data(), buffer_.size() - std::min(buffer_.size(), kTrailerSize));
    held_ = buffer_.substr(passed.size());
    hasher_.add(passed);
    received_ += passed.size();
    return passed;
  }

  static la_ssize_t on_input(archive* /*in*/, void* self, const void** bytes) {
    const std::string_view piece = static_cast<ArchiveReader*>(self)->fill();
    *bytes = piece.data();
    return std::ssize(piece);
  }

  const Fd& from_;
  Hasher hasher_;
  std::string buffer_;
  std::string held_;
  uint64_t received_ = 0;
  archive_entry* entry_ = nullptr;
  size_t entries_ = 0;
  uint64_t at_ = 0;
  std::shared_ptr<archive> archive_{archive_read_new(), archive_read_free};
};

Header read_header(ArchiveReader& in) {
  if (in.size() > kLargestHeader) ArchiveReader::fail("its header is too large");
  std::string bytes;
  for (std::string_view piece = in.dense_piece(); !piece.empty(); piece = in.dense_piece()) bytes += piece;
  uint64_t format = 0;
  try {
    const protocol::Value fields = protocol::decode(bytes, bytes.size());
    format = fields["format"].number();
    if (format == kFormat) return protocol::from_result<Header>(fields);
  } catch (const Failure& failure) {
    ArchiveReader::fail(failure.what());
  }
  throw Failure(Code::incompatible,
                cat("the file has the format ", format, " and this version reads ", kFormat, "; upgrade sandpool"));
}

/// The pieces come in any size, and the draft takes whole pages.
void read_part(ArchiveReader& in, std::string_view name, Draft& draft) {
  draft.begin(name, in.size(), vmm::PartSink::Rest::zeros);
  uint64_t start = 0;
  std::string pages;
  for (auto piece = in.piece(); !piece.second.empty(); piece = in.piece()) {
    if (piece.first != start + pages.size()) draft.add(std::exchange(start, piece.first), std::exchange(pages, {}));
    const size_t whole = (pages += piece.second).size() / vmm::kPageSize * vmm::kPageSize;
    draft.add(std::exchange(start, start + whole), std::string_view(pages).substr(0, whole));
    pages.erase(0, whole);
  }
  draft.add(start, pages);
}

}  // namespace

void write_archive(Store& store, const Entry& entry, const Fd& to) {
  const Manifest& manifest = *entry.manifest;
  for (const Blob& file : manifest.files) store.blobs().check_file(file);
  ArchiveWriter out(to);
  std::string header;
  protocol::encode(protocol::to_map(Header{kFormat, entry.record, manifest.hardware}), header);
  out.begin(std::string(kHeaderEntry), header.size());
  out.add(header);
  for (const Part& part : manifest.parts) {
    out.begin(cat(kPartsFolder, part.name), part.size, part.runs);
    store.blobs().read(manifest, part, [&](uint64_t offset, std::string_view pages) {
      out.skip_to(offset);
      out.add(pages);
    });
    out.skip_to(part.size);
  }
  for (const Blob& file : manifest.files) {
    const std::string path = store.blobs().path(file.name);
    out.begin(cat(kFilesFolder, file.role), size_of(open_file(path, O_RDONLY)));
    read_whole(path, [&](std::string_view piece) { out.add(piece); });
  }
  out.finish();
}

Entry read_archive(Store& store, const Fd& from) {
  ArchiveReader in(from);
  Header header = read_header(in);
  Draft draft(store, Draft::Purpose::checkpoint);
  while (in.next()) {
    const std::string name(in.name().substr(in.name().find('/') + 1));
    const bool is_part = in.name().starts_with(kPartsFolder);
    // A part's name becomes that of a file in a machine's folder.
    if (!is_template_name(name) || (!is_part && !in.name().starts_with(kFilesFolder)))
      ArchiveReader::fail("it holds " + quote(in.name()));
    is_part ? read_part(in, name, draft) : draft.receive_file(name, [&] { return in.dense_piece(); });
  }
  in.check_trailer();
  return {std::move(header.record), draft.finish(header.hardware)};
}

}  // namespace sandpool::pool::store
