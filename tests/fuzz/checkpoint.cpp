// The readers of archives, record streams, manifests, records and packs. Checksums are made here, to get past them.
#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <unistd.h>
#include <zstd.h>

#include <algorithm>
#include <filesystem>

#include "core/logs/log.h"
#include "core/paths.h"
#include "store/importer.h"
#include "store/pack.h"
#include "store/unpack/unpack.h"
#include "tests/fuzz/fuzz.h"

// The store warns only of what should not happen here, and the real logger is slow to build.
void sandpool::log::warning(std::string_view /*message*/, Fields /*fields*/) { INSIST(false); }

namespace sandpool::fuzz {
namespace {

using namespace store;

enum Mode : char { kTar, kCompressedTar, kRecords, kPlainEntry, kCompressedEntry, kPack, kModes };

/// A small archive can unpack to terabytes, so its reader goes away after this much.
constexpr size_t kMostUnpacked = 1 * kMiB;
constexpr size_t kPackPages = kFramePages + 2;

struct Scratch {
  ~Scratch() { std::filesystem::remove_all(folder); }

  std::string folder = cat(std::filesystem::temp_directory_path().string(), "/sandpool-fuzz-", hex(random_bytes(8)));
  Store store{folder + "/store", 64 * kMiB};
  Blobs blobs{folder + "/packs"};
};

Scratch& scratch() {
  static Scratch only;
  return only;
}

ByteSource source_of(std::string_view bytes, size_t step = SIZE_MAX) {
  return [in = Input(bytes), step](std::span<char> into) mutable {
    return in.take(std::min(step, into.size())).copy(into.data(), into.size());
  };
}

std::string compressed(std::string_view plain) {
  static ZSTD_CCtx* const context = ZSTD_createCCtx();
  std::string packed(ZSTD_compressBound(plain.size()), '\0');
  packed.resize(ZSTD_compressCCtx(context, packed.data(), packed.size(), plain.data(), plain.size(), 1));
  return packed;
}

/// The pages that are not zeros, of each entry by its name.
using Contents = std::map<std::string, std::map<uint64_t, std::string>>;

void add(Contents::mapped_type& pages, uint64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const std::string_view piece = bytes.substr(0, kPageSize - offset % kPageSize);
    if (piece != std::string(piece.size(), '\0'))
      pages.try_emplace(offset / kPageSize, kPageSize, '\0')
          .first->second.replace(offset % kPageSize, piece.size(), piece);
    offset += piece.size();
    bytes.remove_prefix(piece.size());
  }
}

/// Nothing if the stream is refused.
std::optional<Contents> contents_of(std::string_view records, size_t step) {
  Contents contents;
  const auto error = failure_of([&] {
    RecordReader in(source_of(records, step));
    do {
      auto& pages = contents[in.name()];
      INSIST(std::ranges::count(in.name(), '/') <= 1 && !in.name().ends_with("/..") && is_tame(in.name()));
      for (auto piece = in.piece(); !piece.second.empty(); piece = in.piece()) {
        INSIST(piece.first + piece.second.size() <= in.size());
        add(pages, piece.first, piece.second);
      }
    } while (in.next());
  });
  INSIST(!error || is_tame(error->message));
  contents.erase(std::string(kHeaderEntry));
  return error ? std::nullopt : std::optional(contents);
}

Contents stored_contents(const Manifest& manifest) {
  Contents contents;
  Blobs& blobs = scratch().store.blobs();
  for (const Part& part : manifest.parts) {
    auto& pages = contents[cat(kPartsFolder, part.name)];
    blobs.read(manifest, part, [&](uint64_t offset, std::string_view bytes) { add(pages, offset, bytes); });
  }
  for (const Blob& file : manifest.files)
    add(contents[cat(kFilesFolder, file.role)], 0, read_text(blobs.check_file(file)));
  return contents;
}

/// An import stores just what the stream holds, and once it is dropped nothing is left.
void check_records(std::string_view records, size_t step) {
  Store& store = scratch().store;
  const std::optional<Contents> expected = contents_of(records, step);
  Entry entry;
  if (const auto error = failure_of([&] { entry = take_in(store, source_of(records)); })) {
    INSIST(error->code == Code::corrupt || error->code == Code::incompatible || error->code == Code::internal);
    INSIST(is_tame(error->message));
  } else {
    INSIST(expected == stored_contents(*entry.manifest));
    INSIST(entry.record.id.empty() && entry.record.kind.empty() && entry.record.owner == Owner{});
    INSIST(encode(decode_manifest(encode(*entry.manifest))) == encode(*entry.manifest));
    entry = {};
    store.collect();
  }
  INSIST(store.blobs().names().empty());
}

std::string unpacked(std::string_view packed, size_t step) {
  const std::string archive = cat(packed, kTrailerStart, hash_of(packed).bytes());
  std::string records;
  failure_of([&] {
    unpack(source_of(archive, step), [&](std::string_view record) {
      if (records.size() > kMostUnpacked) throw Failure(Code::io_error, "its reader has gone");
      INSIST(record.size() <= sizeof(RecordHead) + kLargestPiece);
      records += record;
    });
  });
  return records;
}

void check_archive(std::string_view packed, size_t step) {
  const std::string records = unpacked(packed, step);
  const auto whole = contents_of(unpacked(packed, SIZE_MAX), SIZE_MAX);
  const auto split = contents_of(records, SIZE_MAX);
  // The library reads ahead, so whether it meets damage after the tar's end depends on the pieces.
  INSIST(!whole || !split || whole == split);
  if (split) check_records(records, step);
}

std::string page_at(uint64_t slot) { return std::string(kPageSize, static_cast<char>('a' + slot)); }

/// A frame that is compressed or is not, then a short one.
const std::string& good_pack(bool compress) {
  static std::map<bool, std::string> packs;
  if (packs.contains(compress)) return packs[compress];
  const std::string path = cat(scratch().folder, "/good-", packs.size());
  PackWriter writer(path, compress);
  for (size_t slot = 0; slot < kPackPages; ++slot) writer.add(page_at(slot), hash_of(page_at(slot)));
  writer.finish();
  return packs[compress] = read_text(path);
}

/// Writes it under the digest of what it says is its index.
Blob place_pack(std::string_view bytes) {
  uint64_t pages = 0;
  bytes.substr(bytes.size() - std::min(bytes.size(), sizeof pages)).copy(reinterpret_cast<char*>(&pages), sizeof pages);
  const uint64_t index = (pages + kFramePages - 1) / kFramePages * sizeof pages + pages * sizeof(Hash) + sizeof pages;
  const Hash digest = hash_of(bytes.substr(bytes.size() - std::min(bytes.size(), index)));
  Blob blob{cat("own-", hex(digest.bytes()), "-0.pack")};
  write_text(scratch().blobs.path(blob.name), bytes);
  return blob;
}

void read_parts(Manifest manifest, std::string_view pack) {
  const Blob blob = place_pack(pack);
  std::ranges::fill(manifest.packs, blob);
  for (const Part& part : manifest.parts) {
    uint64_t end = 0;
    const auto error = failure_of([&] {
      scratch().blobs.read(manifest, part, [&](uint64_t offset, std::string_view pages) {
        INSIST(offset >= end && offset < part.size && !pages.empty() && pages.size() <= part.size - offset);
        end = offset + pages.size();
        const std::string_view first = pages.substr(0, kPageSize);
        INSIST(page_at(first[0] - 'a').starts_with(first));
      });
    });
    INSIST(!error || error->code == Code::corrupt);
  }
  scratch().blobs.remove(blob.name);
}

void check_entry(std::string_view packed) {
  const std::string bytes = cat(hash_of(packed).bytes(), packed);
  Record record;
  auto error = failure_of([&] { record = decode_record(bytes); });
  INSIST(error ? error->code == Code::corrupt : encode(decode_record(encode(record))) == encode(record));
  Manifest manifest;
  error = failure_of([&] { manifest = decode_manifest(bytes); });
  INSIST(error ? error->code == Code::corrupt : encode(decode_manifest(encode(manifest))) == encode(manifest));
  if (error) return;
  for (const auto* blobs : {&manifest.packs, &manifest.files}) {
    for (const Blob& blob : *blobs) INSIST(blob.name.find('/') == std::string::npos);
  }
  read_parts(std::move(manifest), good_pack(true));
}

Manifest sample_manifest() {
  return {.parts = {{"memory", 40 * kPageSize - 5, {{1, 0, kPackPages - 1, 0}, {39, kPackPages - 1, 1, 0}}}},
          .packs = {{"own-0-0.pack"}},
          .files = {{"own-0-0.file", "root"}}};
}

void check_pack(Input& in) {
  std::string bytes = good_pack(!in.flag());
  while (!in.empty() && bytes.size() < kMiB) {
    const size_t at = bytes.size() - in.amount(bytes.size());
    const size_t removed = in.amount();
    bytes.replace(at, removed, in.text());
  }
  read_parts(sample_manifest(), bytes);
}

std::string sample_tar() {
  std::string tar(16 * kKiB, '\0');
  size_t used = 0;
  archive* out = archive_write_new();
  archive_write_set_format_pax(out);
  archive_write_set_bytes_per_block(out, 0);
  archive_write_open_memory(out, tar.data(), tar.size(), &used);
  for (const auto& [name, data] : {std::pair{"sandpool-checkpoint", encoded(protocol::to_map(ArchiveHeader{}))},
                                   {"parts/memory", std::string(kPageSize, '\0') + "a page"},
                                   {"files/root", "a root"}}) {
    const std::shared_ptr<archive_entry> entry(archive_entry_new(), archive_entry_free);
    archive_entry_set_pathname(entry.get(), name);
    archive_entry_set_mode(entry.get(), AE_IFREG | 0600);
    archive_entry_set_size(entry.get(), std::ssize(data));
    if (data.size() > kPageSize) archive_entry_sparse_add_entry(entry.get(), kPageSize, std::ssize(data) - kPageSize);
    archive_write_header(out, entry.get());
    archive_write_data(out, data.data(), data.size());
  }
  archive_write_free(out);
  return tar.substr(0, used);
}

/// Mends the checksum of each block that looks like a tar header.
std::string mended(std::string tar) {
  for (size_t at = 0; at + 512 <= tar.size(); at += 512) {
    if (tar.compare(at + 257, 5, "ustar") != 0) continue;
    tar.replace(at + 148, 8, 8, ' ');
    unsigned sum = 0;
    for (const char byte : std::string_view(tar).substr(at, 512)) sum += static_cast<uint8_t>(byte);
    std::snprintf(&tar[at + 148], 7, "%06o", sum);
  }
  return tar;
}

}  // namespace

void run(Input in) {
  const size_t mode = in.below(kModes);
  const size_t step = 1 + 16 * in.below(256);
  if (mode == kTar) check_archive(compressed(mended(std::string(in.rest()))), step);
  if (mode == kCompressedTar) check_archive(in.rest(), step);
  if (mode == kRecords) check_records(in.rest(), step);
  if (mode == kPlainEntry) check_entry(compressed(in.rest()));
  if (mode == kCompressedEntry) check_entry(in.take(512));
  if (mode == kPack) check_pack(in);
}

std::vector<std::string> seeds() {
  const auto seed = [](Mode mode, std::string_view bytes) { return cat(std::string{mode, '\x7f'}, bytes); };
  const std::string tar = sample_tar();
  const std::string sample = read_text(SANDPOOL_SAMPLES "/format-1/export.tar.zst");
  std::vector<std::string> all{seed(kTar, tar),
                               seed(kCompressedTar, compressed(tar)),
                               seed(kCompressedTar, sample.substr(0, sample.rfind(kTrailerStart))),
                               seed(kRecords, unpacked(compressed(tar), SIZE_MAX)),
                               seed(kPack, ""),
                               seed(kPack, "\1\10\1\1\21")};
  for (const std::string& entry : {encode(sample_manifest()), encode(Record{.labels = {{"a", "b"}}})}) {
    const std::string packed = entry.substr(sizeof(Hash));
    std::string plain(4 * kKiB, '\0');
    plain.resize(ZSTD_decompress(plain.data(), plain.size(), packed.data(), packed.size()));
    all.push_back(seed(kCompressedEntry, packed));
    all.push_back(seed(kPlainEntry, plain));
  }
  return all;
}

}  // namespace sandpool::fuzz
