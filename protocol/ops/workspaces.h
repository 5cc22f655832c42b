// The ops on workspaces.
#pragma once

#include "protocol/ops/files.h"

namespace sandpool::protocol {

inline constexpr const char* kWorkspaceFolder = "/workspace";

/// What the patch needs to know of the host's repositories, as a file in the archive. See docs/protocol.md.
inline constexpr std::string_view kWorkspaceNotes = ".git/sandpool";
inline constexpr std::string_view kWorkspaceNotesVersion = "sandpool workspace 1\n";
/// A larger file is written as a binary one is, which takes little memory.
inline constexpr size_t kLargestTextInPatch = 4 * kMiB;

struct OfWorkspace {
  std::string workspace;
  void fields(auto& v) { v.required("workspace", workspace); }
};

/// Its input is a tar archive.
struct PutWorkspace : OfWorkspace {
  Bytes data;
  bool stream = false;
  uint64_t size = 0;  ///< At least this much is to come.
  void fields(auto& v) {
    OfWorkspace::fields(v);
    v.optional("data", data);
    v.optional("stream", stream);
    v.optional("size", size);
  }
};

struct Diff : Delivery {
  bool ignored = false;
  void fields(auto& v) {
    Delivery::fields(v);
    v.optional("ignored", ignored);
  }
};

struct WorkspaceSize {
  uint64_t bytes = 0;  ///< In the store.
  void fields(auto& v) { v.required("bytes", bytes); }
};

// clang-format off
using WorkspaceOps = OpTable<
    Op<"put_workspace", PutWorkspace, WorkspaceSize, kCancellable>,
    Op<"find_workspace", OfWorkspace, WorkspaceSize>,
    Op<"delete_workspace", OfWorkspace, Empty, kNotInSdk>,
    Op<"diff", InSandbox<Diff>, Download, kInGuest | kDataOutput>>;
// clang-format on

}  // namespace sandpool::protocol
