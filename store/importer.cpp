#include "store/importer.h"

#include "core/text.h"
#include "protocol/codec.h"
#include "store/manifest_writer.h"

namespace sandpool::store {
namespace {

constexpr size_t kLargestHeader = 8 * kMiB;
/// A record holds what a request and a template gave it.
constexpr size_t kMostHeaderElements = 4 * protocol::kMaxElements;

ArchiveHeader read_header(RecordReader& in) {
  if (in.size() > kLargestHeader) refuse_as_damaged("its header is too large");
  std::string bytes;
  for (std::string_view piece = in.dense_piece(); !piece.empty(); piece = in.dense_piece()) bytes += piece;
  uint64_t format = 0;
  try {
    protocol::Value fields = protocol::decode(bytes, kMostHeaderElements);
    format = fields["format"].number();
    if (format >= kOldestFormat && format <= kFormat) return protocol::from_result<ArchiveHeader>(std::move(fields));
  } catch (const Failure& failure) {
    refuse_as_damaged(failure.what());
  }
  throw Failure(Code::incompatible,
                cat("the file has the format ", format, " and this version reads ", kFormat, "; upgrade sandpool"));
}

/// The pieces come in any size, and the writer takes whole pages.
void read_part(RecordReader& in, std::string_view name, ManifestWriter& writer) {
  writer.begin(name, in.size(), PartSink::Rest::zeros);
  uint64_t start = 0;
  std::string pages;
  for (auto piece = in.piece(); !piece.second.empty(); piece = in.piece()) {
    if (piece.first != start + pages.size()) writer.add(std::exchange(start, piece.first), std::exchange(pages, {}));
    const size_t whole = (pages += piece.second).size() / kPageSize * kPageSize;
    writer.add(std::exchange(start, start + whole), std::string_view(pages).substr(0, whole));
    pages.erase(0, whole);
  }
  writer.add(start, pages);
}

}  // namespace

Entry take_in(Store& store, ByteSource records) {
  RecordReader in(std::move(records));
  ArchiveHeader header = read_header(in);
  if (!header.hardware.volume_disks.fits_in(kMostVolumeDisks)) refuse_as_damaged("it has too many disks");
  // The file's maker must not choose which of the importer's secrets its programs get.
  header.record.context.secrets.clear();
  header.record.context.terms.secrets.reset();
  header.record.context.terms.headers.reset();
  ManifestWriter writer(store, ManifestWriter::Purpose::checkpoint);
  while (in.next()) {
    const std::string name = in.name().substr(in.name().find('/') + 1);
    if (in.name() == cat(kPartsFolder, kRootRole)) refuse_as_damaged("its root is among its parts");
    in.name().starts_with(kPartsFolder) ? read_part(in, name, writer)
                                        : writer.receive_file(name, [&] { return in.dense_piece(); });
  }
  return {std::move(header.record), writer.finish(header.hardware)};
}

}  // namespace sandpool::store
