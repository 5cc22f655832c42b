// The ops that save sandboxes and bring them back.
#pragma once

#include "protocol/ops/sandboxes.h"

namespace sandpool::protocol {

inline constexpr uint64_t kMostForks = 256;

/// `checkpoint` and `import_checkpoint`.
struct TakeCheckpoint {
  std::optional<std::string> name;
  StringMap labels;
  void fields(auto& v) {
    v.optional("name", name);
    v.optional("labels", labels);
  }
};

struct CheckpointInfo {
  std::string checkpoint;
  std::optional<std::string> name;
  StringMap labels;
  std::optional<std::string> parent;
  std::string sandbox;
  std::string template_name;
  std::string backend;
  std::string isolation;
  uint64_t created_ms = 0;
  uint64_t size = 0;
  std::optional<uint64_t> pause_us;  ///< Only in the result of `checkpoint`.
  void fields(auto& v) {
    v.required("checkpoint", checkpoint);
    v.nullable("name", name);
    v.required("labels", labels);
    v.nullable("parent", parent);
    v.required("sandbox", sandbox);
    v.required("template", template_name);
    v.required("backend", backend);
    v.required("isolation", isolation);
    v.required("created_ms", created_ms);
    v.required("size", size);
    v.optional("pause_us", pause_us);
  }
};

struct ListCheckpoints {
  StringMap labels;
  std::optional<std::string> sandbox;
  std::optional<uint64_t> created_after_ms;
  void fields(auto& v) {
    v.optional("labels", labels);
    v.optional("sandbox", sandbox);
    v.optional("created_after_ms", created_after_ms);
  }
};

struct CheckpointList {
  std::vector<CheckpointInfo> checkpoints;
  bool more = false;
  void fields(auto& v) {
    v.required("checkpoints", checkpoints);
    v.required("more", more);
  }
};

struct OfCheckpoint {
  std::string checkpoint;
  void fields(auto& v) { v.required("checkpoint", checkpoint); }
};

struct LabelCheckpoint : OfCheckpoint, SetLabels {
  void fields(auto& v) {
    OfCheckpoint::fields(v);
    SetLabels::fields(v);
  }
};

struct Resume {
  bool from_disk = false;
  std::optional<Millis> wait;
  void fields(auto& v) {
    v.optional("from_disk", from_disk);
    v.optional("wait_ms", wait);
  }
};

struct Restore : OfCheckpoint, Resume {
  void fields(auto& v) {
    OfCheckpoint::fields(v);
    Resume::fields(v);
  }
};

struct Restored {
  std::string sandbox;
  std::string isolation;
  void fields(auto& v) {
    v.required("sandbox", sandbox);
    v.required("isolation", isolation);
  }
};

struct Fork {
  uint64_t count = 1;
  std::optional<Millis> wait;
  void fields(auto& v) {
    v.optional("count", count);
    v.optional("wait_ms", wait);
  }
};

struct Forked {
  Strings sandboxes;
  std::string isolation;
  void fields(auto& v) {
    v.required("sandboxes", sandboxes);
    v.required("isolation", isolation);
  }
};

struct Paused {
  bool saved = false;
  std::optional<std::string> why_not;
  void fields(auto& v) {
    v.required("saved", saved);
    v.nullable("why_not", why_not);
  }
};

struct Import : TakeCheckpoint {
  Bytes data;
  bool stream = false;
  std::optional<std::string> for_tenant;
  void fields(auto& v) {
    TakeCheckpoint::fields(v);
    v.optional("for_tenant", for_tenant);
    v.optional("data", data);
    v.optional("stream", stream);
  }
};

// clang-format off
using CheckpointOps = OpTable<
    Op<"checkpoint", InSandbox<TakeCheckpoint>, CheckpointInfo>,
    Op<"restore", InSandbox<Restore>, Restored>,
    Op<"fork", InSandbox<Fork>, Forked>,
    Op<"pause", InSandbox<Empty>, Paused>,
    Op<"resume", InSandbox<Resume>, Empty>,
    Op<"list_checkpoints", ListCheckpoints, CheckpointList, kAlwaysTaken>,
    Op<"label_checkpoint", LabelCheckpoint, Empty>,
    Op<"delete_checkpoint", OfCheckpoint, Empty>,
    Op<"export_checkpoint", OfCheckpoint, Transferred, kCancellable>,
    // A VMM trusts a saved state as it trusts its own options, and some name the host's files in it.
    Op<"import_checkpoint", Import, CheckpointInfo, kCancellable | kOperatorOnly>>;
// clang-format on

}  // namespace sandpool::protocol
