// What the store knows of a saved machine: where its pages are, and whose it is. docs/store.md has the format.
#pragma once

#include <memory>

#include "config/config.h"
#include "core/ids.h"
#include "protocol/ops/previews.h"
#include "protocol/ops/sandboxes.h"
#include "store/traits.h"

namespace sandpool::store {

inline constexpr uint64_t kFormat = 2;
inline constexpr uint64_t kOldestFormat = 1;

/// Pages that are next to each other both in a part and in a pack.
struct Run {
  uint64_t page = 0;
  uint64_t slot = 0;
  uint32_t count = 0;
  uint32_t pack = 0;  ///< An index into its manifest's packs.

  uint64_t end() const { return page + count; }
};

struct Part {
  std::string name;
  uint64_t size = 0;
  std::vector<Run> runs;  ///< In order. The pages between them are zeros.

  /// Joins it to the last run if it can.
  void append(const Run& run);
};

/// A file of the store.
struct Blob {
  std::string name;
  std::string role;  ///< Empty for a pack.

  void fields(auto& v) {
    v.required("name", name);

    v.required("role", role);
  }
};

inline constexpr std::string_view kRootRole = "root";
inline constexpr std::string_view kKernelRole = "kernel";
inline constexpr std::string_view kInitramfsRole = "initramfs";
inline constexpr std::string_view kWorkspaceRole = "workspace";
/// A workspace as it was sent, for guests that have no disks.
inline constexpr std::string_view kArchiveRole = "archive";
/// What the client has said of a workspace's files.
inline constexpr std::string_view kListingRole = "listing";

struct Hardware {
  Traits traits;
  uint64_t vcpus = 0;
  uint64_t memory = 0;
  uint64_t disk = 0;
  VolumeDisks volume_disks{0, 0};

  Size size() const { return {vcpus, memory, disk}; }
  void fields(auto& v) {
    v.required("traits", traits);
    v.required("vcpus", vcpus);
    v.required("memory", memory);
    v.required("disk", disk);
    v.optional("volume_disks", volume_disks);
  }
};

/// It names every page itself, so restoring it takes no longer for having ancestors, and needs none of their entries.
struct Manifest {
  std::string id;
  Hardware hardware;
  std::vector<Part> parts;
  std::vector<Blob> packs;
  std::vector<Blob> files;
  uint64_t added_bytes = 0;  ///< What it took of the disk, beyond what was there.
  /// If its root is kept as a part, and not as a whole file: the same in all manifests that have that root.
  std::string root_id;

  /// Null if it has none.
  const Blob* file(std::string_view role) const;
  const Part* part(std::string_view name) const;
  /// For each of its packs, the runs of all parts that lie there, in the pack's order.
  std::vector<std::vector<Run>> runs_by_pack(std::string_view part_left_out = {}) const;
};

/// Nothing that a manifest names is removed while it is pinned.
using Pin = std::shared_ptr<const Manifest>;

inline constexpr std::string_view kCheckpoint = "checkpoint";
inline constexpr std::string_view kSandbox = "sandbox";
inline constexpr std::string_view kTemplate = "template";
inline constexpr std::string_view kWorkspace = "workspace";
/// A configured template's snapshot, which its checkpoints share.
inline constexpr std::string_view kBase = "base";

/// What a built template needs to be booted again, at another size.
struct BootSteps {
  protocol::Strings warmup;
  std::optional<std::string> python;
  protocol::Strings start;
  protocol::Strings ready;
  uint64_t ready_port = 0;
  Millis ready_timeout{};

  void fields(auto& v) {
    v.required("warmup", warmup);
    v.optional("python", python);
    v.required("start", start);
    v.required("ready", ready);
    v.required("ready_port", ready_port);
    v.required("ready_timeout_ms", ready_timeout);
  }
};

/// What commands in a saved machine are given.
struct Context {
  protocol::StringMap env;
  std::string cwd;
  std::string user;
  protocol::Strings prime;
  protocol::Acquire terms;  ///< Of the sandbox's lease. They come before the rest, which is its template's.
  protocol::Strings python_prime;
  protocol::Strings network;
  std::optional<AfterCopy> after_copy;
  std::optional<bool> workspace;
  std::optional<BootSteps> boot;
  std::optional<Size> shrunk;
  std::vector<MountedVolume> volumes;
  std::optional<Size> size;                                ///< Of a sandbox, to show while it is on disk.
  protocol::Strings secrets;                               ///< Only their names.
  std::optional<std::vector<protocol::Preview>> previews;  ///< Of a sandbox.

  void fields(auto& v) {
    v.required("env", env);
    v.required("cwd", cwd);
    v.required("user", user);
    v.required("prime", prime);
    v.required("terms", terms);
    v.optional("python_prime", python_prime);
    v.optional("network", network);
    v.optional("after_copy", after_copy);
    v.optional("workspace", workspace);
    v.optional("boot", boot);
    v.optional("shrunk", shrunk);
    v.optional("volumes", volumes);
    v.optional("size", size);
    v.optional("secrets", secrets);
    v.optional("previews", previews);
  }
};

struct Record {
  // These have columns of their own.
  std::string id;
  std::string kind;
  Owner owner;
  std::string parent;

  std::string name;
  protocol::StringMap labels;
  std::string sandbox;
  std::string template_name;
  std::string backend;
  std::string isolation;
  uint64_t bytes = 0;
  uint64_t created_ms = 0;
  uint64_t expires_ms = 0;   ///< For a sandbox.
  uint64_t warm = 0;         ///< For a template.
  uint64_t max = 0;          ///< Likewise.
  uint64_t warm_max = 0;     ///< Likewise, if it is more than `warm`.
  uint64_t spare = 0;        ///< Likewise.
  bool built = false;        ///< A template that is not from a checkpoint.
  bool sleeps = false;       ///< A template that is unloaded while it is idle.
  std::string image;         ///< For a template that an acquire has made of one.
  uint64_t used_ms = 0;      ///< Likewise: when it last woke.
  std::string build_key;     ///< For a built template: it stands for all that its snapshot was made of.
  protocol::Strings layers;  ///< Likewise: a digest for each, lowest first.
  Context context;
  bool damaged = false;  ///< Then it has only what is in the columns.

  void fields(auto& v) {
    v.required("name", name);
    v.required("labels", labels);
    v.required("sandbox", sandbox);
    v.required("template", template_name);
    v.required("backend", backend);
    v.required("isolation", isolation);
    v.required("bytes", bytes);
    v.required("created_ms", created_ms);
    v.required("expires_ms", expires_ms);
    v.required("warm", warm);
    v.required("max", max);
    v.required("context", context);
    v.optional("warm_max", warm_max);
    v.optional("spare", spare);
    v.optional("built", built);
    v.optional("sleeps", sleeps);
    v.optional("image", image);
    v.optional("used_ms", used_ms);
    v.optional("build_key", build_key);
    v.optional("layers", layers);
  }

  /// For errors: "checkpoint cp-1f ('before tests')".
  std::string title() const;
};

// Compressed, after a checksum. Decoding throws `corrupt`.
std::string encode(const Manifest& manifest);
std::string encode(const Record& record);
Manifest decode_manifest(std::string_view bytes);
Record decode_record(std::string_view bytes);

}  // namespace sandpool::store
