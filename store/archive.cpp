#include "store/archive.h"

#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"
#include "io/child.h"
#include "protocol/codec.h"
#include "store/hash.h"
#include "store/importer.h"
#include "store/unpack/unpack.h"

namespace sandpool::store {
namespace {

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
      const uint64_t start = run.page * kPageSize;
      archive_entry_sparse_add_entry(entry.get(), static_cast<int64_t>(start),
                                     static_cast<int64_t>(std::min(run.end() * kPageSize, size) - start));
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

bool is_socket(const Fd& fd) {
  struct stat status {};
  return fstat(fd.get(), &status) == 0 && S_ISSOCK(status.st_mode);
}

}  // namespace

void write_archive(Store& store, const Entry& entry, const Fd& to) {
  const Manifest& manifest = *entry.manifest;
  for (const Blob& file : manifest.files) store.blobs().check_file(file);
  ArchiveWriter out(to);
  std::string header;
  protocol::encode(protocol::to_map(ArchiveHeader{kFormat, entry.record, manifest.hardware}), header);
  out.begin(std::string(kHeaderEntry), header.size());
  out.add(header);
  for (const Part& part : manifest.parts) {
    part.name == kRootRole ? out.begin(cat(kFilesFolder, kRootRole), part.size)
                           : out.begin(cat(kPartsFolder, part.name), part.size, part.runs);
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

Entry read_archive(Store& store, const Fd& from, const jail::Jail& jail) {
  Pipe records = make_pipe();
  fcntl(records.read.get(), F_SETPIPE_SZ, 1 * kMiB);  // only for speed
  // It gets these two descriptors, and the policy that allows least.
  const io::Invocation invocation{.argv = {libexec_path("sandpool-unpack")},
                                  .fds = {from.get(), records.write.get(), -1}};
  const auto cgroup = jail.make_cgroup({});
  const auto unpacker = jail.start(invocation, jail.rules_for(invocation.argv[0], {}).get(), {}, cgroup.get());
  records.write.reset();
  // The unpacker may be slow to notice that its input has closed, or may not want to.
  std::array<pollfd, 2> watched{{{records.read.get(), POLLIN}, {is_socket(from) ? from.get() : -1}}};
  return take_in(store, [&](std::span<char> into) -> size_t {
    check(TEMP_FAILURE_RETRY(poll(watched.data(), watched.size(), -1)), "cannot wait for the unpacker");
    if (watched[1].revents != 0) return 0;
    return check(TEMP_FAILURE_RETRY(read(records.read.get(), into.data(), into.size())), "cannot read the archive");
  });
}

}  // namespace sandpool::store
