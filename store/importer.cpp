#include "store/importer.h"

#include "core/text.h"
#include "protocol/codec.h"
#include "store/manifest_writer.h"

namespace sandpool::pool::store {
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
    if (format == kFormat) return protocol::from_result<ArchiveHeader>(std::move(fields));
  } catch (const Failure& failure) {
    refuse_as_damaged(failure.what());
  }
  throw Failure(Code::incompatible,
                cat("the file has the format ", format, " and this version reads ", kFormat, "; upgrade sandpool"));
}

/// The pieces come in any size, and the draft takes whole pages.
void read_part(RecordReader& in, std::string_view name, Draft& draft) {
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

Entry take_in(Store& store, ByteSource records) {
  RecordReader in(std::move(records));
  ArchiveHeader header = read_header(in);
  Draft draft(store, Draft::Purpose::checkpoint);
  while (in.next()) {
    const std::string name = in.name().substr(in.name().find('/') + 1);
    in.name().starts_with(kPartsFolder) ? read_part(in, name, draft)
                                        : draft.receive_file(name, [&] { return in.dense_piece(); });
  }
  return {std::move(header.record), draft.finish(header.hardware)};
}

}  // namespace sandpool::pool::store
