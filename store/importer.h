// The daemon's half of an import: from the unpacker's records to pages and files in the store. Blocks.
#pragma once

#include "store/records.h"
#include "store/store.h"

namespace sandpool::store {

/// What an archive's first entry holds.
struct ArchiveHeader {
  uint64_t format = kFormat;
  Record record;
  Hardware hardware;

  void fields(auto& v) {
    v.required("format", format);
    v.required("record", record);
    v.required("hardware", hardware);
  }
};

/// Its result and its errors are those of `read_archive`.
Entry take_in(Store& store, ByteSource records);

}  // namespace sandpool::store
