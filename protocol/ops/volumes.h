// The ops that make, list and delete volumes.
#pragma once

#include "protocol/op.h"

namespace sandpool::protocol {

struct OfVolume {
  std::string volume;
  void fields(auto& v) { v.required("volume", volume); }
};

/// Its input, if it has any, is a tar archive of its first files.
struct CreateVolume : OfVolume {
  std::optional<uint64_t> size;
  Bytes data;
  bool stream = false;
  void fields(auto& v) {
    OfVolume::fields(v);
    v.optional("size", size);
    v.optional("data", data);
    v.optional("stream", stream);
  }
};

struct VolumeInfo : OfVolume {
  uint64_t size = 0;
  uint64_t used_bytes = 0;
  uint64_t created_ms = 0;
  uint64_t readers = 0;
  std::optional<std::string> writer;
  void fields(auto& v) {
    OfVolume::fields(v);
    v.required("size", size);
    v.required("used_bytes", used_bytes);
    v.required("created_ms", created_ms);
    v.required("readers", readers);
    v.nullable("writer", writer);
  }
};

struct VolumeList {
  std::vector<VolumeInfo> volumes;
  void fields(auto& v) { v.required("volumes", volumes); }
};

// clang-format off
using VolumeOps = OpTable<
    Op<"create_volume", CreateVolume, VolumeInfo, kCancellable>,
    Op<"list_volumes", Empty, VolumeList, kAlwaysTaken>,
    Op<"delete_volume", OfVolume, Empty>>;
// clang-format on

}  // namespace sandpool::protocol
