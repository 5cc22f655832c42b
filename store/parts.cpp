#include "store/parts.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"

namespace sandpool::store {

void read_bytes(PartSink& sink, std::string_view name, std::string_view bytes) {
  sink.begin(name, bytes.size(), PartSink::Rest::zeros);
  sink.add(0, bytes);
}

void read_file(PartSink& sink, std::string_view name, const Fd& file) {
  const uint64_t size = size_of(file);
  sink.begin(name, size, PartSink::Rest::zeros);
  std::string buffer(kBatchSize, '\0');
  uint64_t at = 0;
  for (const io::Extent& extent : io::data_extents(file)) {
    at = std::max(at, extent.start / kPageSize * kPageSize);
    for (const uint64_t end = std::min(size, (extent.end + kPageSize - 1) / kPageSize * kPageSize); at < end;) {
      const size_t wanted = std::min(kBatchSize, end - at);
      const std::string_view pages = read_at(file, at, {buffer.data(), wanted}, name);
      if (pages.size() < wanted) throw Failure(Code::io_error, cat("the file ", name, " was cut short"));
      sink.add(std::exchange(at, at + wanted), pages);
    }
  }
}

}  // namespace sandpool::store
