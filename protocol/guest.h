// What only the daemon and the agent say to each other: set-up, and the flow control of each call's streams.
#pragma once

#include <sys/stat.h>

#include <array>

#include "protocol/ops/commands.h"
#include "protocol/ops/files.h"
#include "protocol/ops/interpreters.h"
#include "protocol/ops/sandboxes.h"

namespace sandpool::protocol::guest {

inline constexpr std::string_view kPortName = "sandpool";
/// Disks are found by serial number, because their order differs between VMMs.
inline constexpr std::string_view kRootSerial = "root";
inline constexpr std::string_view kScratchSerial = "scratch";
inline constexpr std::string_view kLaneSerial = "lane";
inline constexpr std::string_view kWorkspaceSerial = "workspace";

/// A back end describes its guest to the agent in these environment variables. With none, the above holds.
inline constexpr const char* kDiskVariable = "SANDPOOL_DISK_";   ///< Followed by a serial: that disk's name in /dev.
inline constexpr const char* kVsockVariable = "SANDPOOL_VSOCK";  ///< The channel is a connection to `kVsockPort`.
inline constexpr const char* kHostedMemory =
    "SANDPOOL_HOSTED_MEMORY";                                       ///< The guest has no kernel of its own. In bytes.
inline constexpr const char* kHostedDisk = "SANDPOOL_HOSTED_DISK";  ///< Likewise.
inline constexpr uint32_t kVsockPort = 1;

/// What a root has at these paths is left out.
inline constexpr std::array<std::string_view, 8> kMadeAtBoot{
    "/dev", "/proc", "/sys", "/run/sandpool", "/etc/hostname", "/etc/hosts", "/etc/machine-id", "/etc/resolv.conf"};
/// Where container engines keep their images and containers. A build keeps nothing that is there.
inline constexpr std::array<std::string_view, 3> kContainerStorage{"/var/lib/containers", "/var/lib/docker",
                                                                   "/var/lib/containerd"};
/// Where `sandpool-changes` is while a template's steps run.
inline constexpr std::string_view kBuildFolder = "/.sandpool-build";

inline constexpr size_t kMaxFrame = 4 * kMiB;
inline constexpr size_t kMaxChunk = 64 * kKiB;

/// Each call starts with this much credit for output, and `exec` and `write_file` with some for input.
inline constexpr size_t kOutputWindow = 256 * kKiB;
inline constexpr size_t kInputWindow = 64 * kKiB;
inline constexpr size_t kMaxInputWindow = 512 * kKiB;
/// An output event costs this much credit beyond its size, so that tiny events are bounded too.
inline constexpr size_t kEventCost = 64;

/// The lane is a disk of equal slots: first those towards the guest, then those towards the host. A piece of output is
/// larger than `kMaxChunk` exactly if it came by the lane, and then it takes a slot instead of credit.
inline constexpr size_t kLaneSlot = 4 * kMiB;
inline constexpr size_t kSlotsEachWay = 2;
inline constexpr size_t kLaneSize = 2 * kSlotsEachWay * kLaneSlot;

struct LanePiece {
  uint64_t slot = 0;
  uint64_t bytes = 0;
  void fields(auto& v) {
    v.required("slot", slot);
    v.required("bytes", bytes);
  }
};

/// Makes a clone a machine of its own.
struct Init {
  std::string hostname;
  Bytes entropy;
  uint64_t time_ns = 0;
  bool batching = true;
  bool lane = false;
  void fields(auto& v) {
    v.required("hostname", hostname);
    v.required("entropy", entropy);
    v.required("time_ns", time_ns);
    v.optional("batching", batching);
    v.optional("lane", lane);
  }
};

struct SetClock {
  uint64_t time_ns = 0;
  void fields(auto& v) { v.required("time_ns", time_ns); }
};

/// Only time ends a connection over IPv6 that is in TIME-WAIT, and that takes a minute.
inline constexpr Millis kLongestUnplug{65'000};

/// The result of `unplug`.
/// The guest's list of the authorities that it trusts, and the one that `trust` adds to it.
inline constexpr const char* kTrustedFile = "/etc/ssl/certs/ca-certificates.crt";
inline constexpr const char* kAuthorityFile = "/usr/local/share/ca-certificates/sandpool.crt";

struct Trust {
  std::string certificate;
  void fields(auto& v) { v.required("certificate", certificate); }
};

struct Unplugged {
  /// An agent that does not say has not looked.
  bool has_datagram_sockets = true;
  void fields(auto& v) { v.optional("has_datagram_sockets", has_datagram_sockets); }
};

/// For `start_interpreter`, `run_code_in` and `exec_in_session`. An interpreter keeps the `own` surroundings that it
/// was started with, so those of its sandbox come apart from them.
struct ForInterpreter : RunCode {
  WhichInterpreter which;
  StringMap own_env;
  std::optional<std::string> own_cwd;
  bool stdin_open = false;
  void fields(auto& v) {
    RunCode::fields(v);
    which.fields(v);
    v.optional("own_env", own_env);
    v.optional("own_cwd", own_cwd);
    v.optional("stdin_open", stdin_open);
  }
};

/// Its data is a stream of frames, each a part of a `CodeOutcome`: results as they are made, or a long exception.
inline constexpr std::string_view kOutcomeEvent = "outcome";

/// Readies a booted guest for its snapshot.
struct Prepare : Actor {};

/// Its owner can read every file, and none has a special bit.
inline mode_t mode_in_workspace(mode_t mode) { return (mode & ACCESSPERMS) | (S_ISDIR(mode) ? S_IRWXU : S_IRUSR); }

/// For `unpack_workspace`, whose input is an archive that takes the place of a disk, and then for `open_workspace`.
struct Workspace {
  std::string user;
  bool read_only = false;
  void fields(auto& v) {
    v.required("user", user);
    v.required("read_only", read_only);
  }
};

/// Its input is an archive that takes the place of the disk.
struct UnpackVolume : Workspace {
  std::string disk;
  void fields(auto& v) {
    Workspace::fields(v);
    v.required("disk", disk);
  }
};

struct Volume {
  std::string disk;
  std::string path;
  uint64_t size = 0;
  bool read_only = false;

  bool operator==(const Volume&) const = default;
  void fields(auto& v) {
    v.required("disk", disk);
    v.required("path", path);
    v.required("size", size);
    v.required("read_only", read_only);
  }
};

/// The agent lets go of each volume that is not exactly one of these, and mounts those that it lacks.
struct SetVolumes {
  std::vector<Volume> volumes;
  std::string user;
  void fields(auto& v) {
    v.required("volumes", volumes);
    v.required("user", user);
  }
};

struct SetSize : WantedSize {};

struct Diff {
  bool ignored = false;
  std::optional<uint64_t> limit;  ///< As for `Read`.
  void fields(auto& v) {
    v.required("ignored", ignored);
    v.optional("limit", limit);
  }
};

struct ListFiles {
  std::optional<uint64_t> limit;  ///< As for `Read`.
  void fields(auto& v) { v.optional("limit", limit); }
};

struct Read : ReadFile {
  /// Fail with `too_large` rather than send more than this.
  std::optional<uint64_t> limit;
  void fields(auto& v) {
    ReadFile::fields(v);
    v.optional("limit", limit);
  }
};

}  // namespace sandpool::protocol::guest
