// The requests on workspaces. See docs/protocol.md.
#pragma once

#include "protocol/requests.h"

namespace sandpool::protocol {

inline constexpr const char* kWorkspaceFolder = "/workspace";

/// What the patch needs to know of the host's repositories, as a file in the archive. See docs/workspaces.md.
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

}  // namespace sandpool::protocol
