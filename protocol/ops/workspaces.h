// The ops on workspaces.
#pragma once

#include "protocol/ops/files.h"

namespace sandpool::protocol {

inline constexpr const char* kWorkspaceFolder = "/workspace";

/// What the patch needs to know of the host's repositories, as a file in the archive. See docs/protocol.md.
inline constexpr std::string_view kWorkspaceNotes = ".git/sandpool";
inline constexpr std::string_view kWorkspaceNotesVersion = "sandpool workspace 1\n";
/// What the client sent, so that it can later send only what has changed. It is a file in the archive too.
inline constexpr std::string_view kWorkspaceListing = ".git/sandpool-files";
inline constexpr std::string_view kWorkspaceListingVersion = "sandpool files 1\n";
/// A larger file is written as a binary one is, which takes little memory.
inline constexpr size_t kLargestTextInPatch = 4 * kMiB;

struct OfWorkspace {
  std::string workspace;
  void fields(auto& v) { v.required("workspace", workspace); }
};

/// Its input is a tar archive. With a `base`, that has only the changes, and a device for each path that has gone.
struct PutWorkspace : OfWorkspace {
  Bytes data;
  bool stream = false;
  uint64_t size = 0;  ///< At least this much is to come.
  std::optional<std::string> base;
  std::optional<Bytes> listing;  ///< Kept for `latest_workspace`.
  void fields(auto& v) {
    OfWorkspace::fields(v);
    v.optional("data", data);
    v.optional("stream", stream);
    v.optional("size", size);
    v.optional("base", base);
    v.optional("listing", listing);
  }
};

struct LatestWorkspace : OfWorkspace {
  Bytes listing;
  void fields(auto& v) {
    OfWorkspace::fields(v);
    v.required("listing", listing);
  }
};

/// Where a new sandbox would start from.
struct Source {
  std::optional<std::string> template_name;
  std::optional<std::string> checkpoint;
  void fields(auto& v) {
    v.optional("template", template_name);
    v.optional("checkpoint", checkpoint);
  }
};

struct HasWorkspace {
  bool has_workspace = false;
  void fields(auto& v) { v.required("has_workspace", has_workspace); }
};

struct Update {
  std::string since;  ///< The version in the listing that the changes were found against.
  bool force = false;
  void fields(auto& v) {
    v.required("since", since);
    v.optional("force", force);
  }
};

/// Its input is a tar archive of changes, as for `PutWorkspace`.
struct UpdateRequest : Update {
  Bytes data;
  bool stream = false;
  void fields(auto& v) {
    Update::fields(v);
    v.optional("data", data);
    v.optional("stream", stream);
  }
};

struct Updated {
  uint64_t written = 0;
  uint64_t removed = 0;
  void fields(auto& v) {
    v.required("written", written);
    v.required("removed", removed);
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
    Op<"latest_workspace", OfWorkspace, LatestWorkspace>,
    Op<"has_workspace", Source, HasWorkspace>,
    Op<"workspace_files", InSandbox<Delivery>, Download, kInGuest | kDataOutput>,
    Op<"update_workspace", InSandbox<UpdateRequest>, Updated, kInGuest | kBulkInput>,
    Op<"delete_workspace", OfWorkspace, Empty, kNotInSdk>,
    Op<"diff", InSandbox<Diff>, Download, kInGuest | kDataOutput>>;
// clang-format on

}  // namespace sandpool::protocol
