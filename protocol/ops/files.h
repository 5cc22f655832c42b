// The ops on a sandbox's files. Clients and the agent use the same fields.
#pragma once

#include "protocol/op.h"

namespace sandpool::protocol {

inline constexpr size_t kLargestInlineFile = 15 * kMiB;
/// The names and values of one file's extended attributes.
inline constexpr size_t kLargestAttributes = 4 * kKiB;

struct PathOp : Actor {
  std::string path;
  void fields(auto& v) {
    v.required("path", path);
    Actor::fields(v);
  }
};

/// `write_file` and `mkdir`.
struct Create : PathOp {
  std::optional<uint64_t> mode;
  bool parents = true;
  void fields(auto& v) {
    PathOp::fields(v);
    v.optional("mode", mode);
    v.optional("parents", parents);
  }
};

struct NewFile : Create {
  std::optional<StringMap> attributes;
  void fields(auto& v) {
    Create::fields(v);
    v.optional("attributes", attributes);
  }
};

struct WriteRequest : NewFile {
  std::optional<Bytes> data;
  bool stream = false;
  void fields(auto& v) {
    NewFile::fields(v);
    v.optional("data", data);
    v.optional("stream", stream);
  }
};

struct ReadFile : PathOp {
  uint64_t offset = 0;
  std::optional<uint64_t> length;
  void fields(auto& v) {
    PathOp::fields(v);
    v.optional("offset", offset);
    v.optional("length", length);
  }
};

struct ReadRequest : ReadFile, Delivery {
  void fields(auto& v) {
    ReadFile::fields(v);
    Delivery::fields(v);
  }
};

struct Download : Transferred {
  std::optional<Bytes> data;  ///< Unless it was streamed.
  void fields(auto& v) {
    Transferred::fields(v);
    v.optional("data", data);
  }
};

struct Stat : PathOp {
  bool follow = true;
  void fields(auto& v) {
    PathOp::fields(v);
    v.optional("follow", follow);
  }
};

struct ListDir : PathOp {
  std::string start_after;
  void fields(auto& v) {
    PathOp::fields(v);
    v.optional("start_after", start_after);
  }
};

struct Move : PathOp {
  std::string to;
  void fields(auto& v) {
    PathOp::fields(v);
    v.required("to", to);
  }
};

struct Remove : PathOp {
  bool recursive = false;
  void fields(auto& v) {
    PathOp::fields(v);
    v.optional("recursive", recursive);
  }
};

struct Symlink : PathOp {
  std::string target;
  void fields(auto& v) {
    PathOp::fields(v);
    v.required("target", target);
  }
};

struct FileInfo {
  std::string name;
  std::string type;
  uint64_t size = 0;
  uint64_t mode = 0;
  uint64_t uid = 0;
  uint64_t gid = 0;
  int64_t mtime_ms = 0;
  std::optional<std::string> target;
  std::optional<int64_t> atime_ms;
  std::optional<int64_t> ctime_ms;
  std::optional<StringMap> attributes;
  void fields(auto& v) {
    v.required("name", name);
    v.required("type", type);
    v.required("size", size);
    v.required("mode", mode);
    v.required("uid", uid);
    v.required("gid", gid);
    v.required("mtime_ms", mtime_ms);
    v.optional("target", target);
    v.optional("atime_ms", atime_ms);
    v.optional("ctime_ms", ctime_ms);
    v.optional("attributes", attributes);
  }
};

struct Listing {
  std::vector<FileInfo> entries;
  bool more = false;
  void fields(auto& v) {
    v.required("entries", entries);
    v.required("more", more);
  }
};

// clang-format off
using FileOps = OpTable<
    Op<"write_file", InSandbox<WriteRequest>, Transferred, kInGuest | kBulkInput | kFileTransfer>,
    Op<"read_file", InSandbox<ReadRequest>, Download, kInGuest | kDataOutput | kFileTransfer>,
    Op<"stat", InSandbox<Stat>, FileInfo, kForwarded>,
    Op<"list_dir", InSandbox<ListDir>, Listing, kForwarded>,
    Op<"mkdir", InSandbox<Create>, Empty, kForwarded>,
    Op<"move", InSandbox<Move>, Empty, kForwarded>,
    Op<"remove", InSandbox<Remove>, Empty, kForwarded>,
    Op<"symlink", InSandbox<Symlink>, Empty, kForwarded>>;
// clang-format on

}  // namespace sandpool::protocol
