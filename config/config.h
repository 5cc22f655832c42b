// The daemon's configuration, its defaults, and its TOML form.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "config/network_policy.h"
#include "core/ids.h"
#include "core/paths.h"
#include "core/units.h"

namespace sandpool {

inline constexpr uint32_t kMostSandboxes = 4096;  ///< Per template.
inline constexpr uint32_t kMostSpares = 64;
inline constexpr uint32_t kMostVcpus = 32;
inline constexpr uint64_t kLeastMemory = 128 * kMiB;
inline constexpr uint64_t kMostMemory = 64 * kGiB;
inline constexpr uint64_t kLeastDisk = 16 * kMiB;
inline constexpr uint64_t kMostDisk = 1024 * kGiB;
inline constexpr uint64_t kLargestWorkspace = 32 * kGiB;
inline constexpr uint64_t kLargestVolume = 1024 * kGiB;

struct Size {
  uint64_t vcpus = 0;
  uint64_t memory = 0;
  uint64_t disk = 0;

  auto operator<=>(const Size&) const = default;  // NOLINT(modernize-use-nullptr): as for Owner
  void fields(auto& v) {
    v.required("vcpus", vcpus);
    v.required("memory", memory);
    v.required("disk", disk);
  }
};

/// How many volumes a machine has disks for. Each disk costs every clone a little, and QEMU has room for three more.
struct VolumeDisks {
  uint64_t read_only = 2;
  uint64_t writable = 1;

  bool fits_in(const VolumeDisks& other) const { return read_only <= other.read_only && writable <= other.writable; }
  auto operator<=>(const VolumeDisks&) const = default;  // NOLINT(modernize-use-nullptr): as for Owner
  void fields(auto& v) {
    v.required("read_only", read_only);
    v.required("writable", writable);
  }
};
/// For a sandbox that needs more than the usual. Firecracker has interrupts for no more.
inline constexpr VolumeDisks kMostVolumeDisks{6, 4};

/// A volume as a sandbox has it.
struct MountedVolume {
  std::string volume;
  std::string path;
  bool read_only = false;
  std::string disk;
  std::string stamp;  ///< The volume's, when it was mounted.

  bool operator==(const MountedVolume&) const = default;
  void fields(auto& v) {
    v.required("volume", volume);
    v.required("path", path);
    v.required("read_only", read_only);
    v.required("disk", disk);
    v.required("stamp", stamp);
  }
};

/// A program that is running in a template's snapshot.
struct Service {
  std::vector<std::string> start;
  /// It is ready once this succeeds, or else once it listens on `ready_port`.
  std::vector<std::string> ready;
  uint32_t ready_port = 0;
  Millis ready_timeout = std::chrono::minutes(2);

  bool operator==(const Service&) const = default;
};

/// A command that runs in each copy before it is handed out. It has its template's surroundings, whatever a caller
/// sets.
struct AfterCopy {
  std::vector<std::string> argv;
  std::map<std::string, std::string> env;
  std::string cwd;
  std::string user;

  bool operator==(const AfterCopy&) const = default;
  void fields(auto& v) {
    v.required("argv", argv);
    v.required("env", env);
    v.required("cwd", cwd);
    v.required("user", user);
  }
};

/// The image or the Dockerfile of a template, where it has one. Paths are absolute.
struct TemplateSource {
  std::string image;
  std::string dockerfile;
  std::string context;
  std::string target;
  std::map<std::string, std::string> arguments;
  std::optional<std::vector<std::string>> network;  ///< For the Dockerfile's steps, in place of the template's.
  std::optional<bool> service;

  bool has_files() const { return !image.empty() || !dockerfile.empty(); }
  bool operator==(const TemplateSource&) const = default;
};

struct TemplateConfig {
  std::string name = "default";
  std::string backend;  ///< Empty means the daemon's.
  /// The reserve follows demand, from `warm` to `warm_max`.
  uint32_t warm = 2;
  uint32_t warm_max = 8;
  /// VMMs that are started ahead, with no guest in them.
  uint32_t spare = 1;
  uint32_t max = 32;
  bool max_was_given = false;
  uint32_t vcpus = 1;
  uint64_t memory = 1 * kGiB;
  bool memory_was_given = false;
  uint64_t disk = 8 * kGiB;
  std::vector<std::string> packages;
  TemplateSource source;
  std::map<std::string, std::string> env;  ///< With the variables that name its mirrors.
  std::string cwd;
  std::string user = "root";
  bool user_was_given = false;
  /// Shell commands run once, before the snapshot.
  std::vector<std::string> warmup{
      "python3 -c 'import json, os, re, subprocess'; bash -c 'ls -l / | cat'; git --version",
      // What the guest has read is shared by all clones. What each reads for itself is slow, and private.
      "find /usr/bin -type f -size -160k -exec cat {} + >/dev/null; /bin/echo"};
  /// Shell commands run in each clone before it counts as warm. A first run takes other paths than later ones.
  std::vector<std::string> prime{"/bin/echo", "/bin/echo ready"};
  /// Code for `run_code`'s interpreter after `warmup`, which is then running in the snapshot.
  std::optional<std::string> python;
  /// With `python`, the same after `prime`.
  std::vector<std::string> python_prime{"print(1)", "print(2)"};
  Service service;
  std::vector<std::string> network;
  std::optional<AfterCopy> after_copy;
  VolumeDisks volume_disks;
  // These are only for a sandbox, and for what is made of one.
  bool has_workspace = false;
  std::optional<Size> shrunk;  ///< If it is smaller than its machine.
  std::vector<MountedVolume> volumes;
  std::vector<std::string> secrets;

  bool operator==(const TemplateConfig&) const = default;
};

/// The most that a client's template or sandbox may ask for.
struct BuildLimits {
  uint32_t vcpus = 4;
  uint64_t memory = 4 * kGiB;
  uint64_t usual_memory = TemplateConfig().memory;  ///< For a build that names none.
  uint64_t disk = 32 * kGiB;
  uint32_t max = 32;
  uint64_t size = 10 * kGiB;   ///< Of its files, both as they are sent and unpacked.
  uint64_t cache = 20 * kGiB;  ///< For all owners' steps.
  Millis timeout = std::chrono::hours(1);
  /// The daemon pulls from these for owners other than its own user.
  std::vector<std::string> registries;
  std::string auth_file;
};

struct WorkspaceLimits {
  uint64_t size = 4 * kGiB;
  uint32_t max = 16;  ///< For each owner. The one that was used longest ago makes room.
  Millis keep = std::chrono::hours(1);
};

struct VolumeLimits {
  uint64_t size = 100 * kGiB;
  uint32_t max = 64;  ///< For each owner.
};

struct Limits {
  uint32_t parallel_starts = 0;  ///< 0 goes by the cores.
  uint32_t queue = 1024;
  uint32_t connections = 4096;
  uint64_t memory = 0;  ///< 0 means three quarters of the host's.
  Millis shrink_after = std::chrono::minutes(1);
  Millis sleep_after = std::chrono::minutes(2);
  Millis wait = std::chrono::seconds(30);
  Millis ttl = std::chrono::hours(1);
  Millis start_timeout = std::chrono::seconds(60);
  Millis agent_timeout = std::chrono::seconds(30);
  Millis drain = std::chrono::seconds(10);
  Millis reclaim = std::chrono::seconds(30);
  Millis downtime = std::chrono::minutes(10);
  Millis idle_exit = std::chrono::minutes(15);
};

struct CheckpointConfig {
  uint64_t quota = 20 * kGiB;
  uint32_t max = 10000;
  /// For checkpoints that are kept unpacked, ready to be restored.
  uint64_t cache = 1 * kGiB;
  uint32_t templates = 1024;
};

/// When a sandbox moves to disk. No time means never.
struct ParkingConfig {
  std::optional<Millis> paused_after = std::chrono::minutes(10);
  std::optional<Millis> idle_after;
  bool on_stop = true;
  Millis wait_for_room = std::chrono::minutes(8);  ///< Within the ten minutes that deploy/ gives a stop.
};

/// A fork server is renewed when it has made `most` sandboxes, or makes one at the age of `longest`.
struct ForkConfig {
  bool enabled = true;
  uint32_t most = 5000;
  Millis longest = std::chrono::hours(1);
};

struct JailConfig {
  bool enabled = true;
  /// A VMM's uid is this plus its process id. The default lies above the ranges that systemd and shadow hand out.
  uint32_t first_uid = 0x7000'0000;
  uint32_t cpu_percent = 150;  ///< Of a core, for each vCPU. The VMM's own threads share it.
  uint64_t disk_rate = 1 * kGiB;
  uint32_t disk_ops = 50'000;
  std::vector<std::string> readable;

  bool operator==(const JailConfig&) const = default;
};

/// What one owner may hold at once.
struct Quota {
  static constexpr uint32_t kNone = UINT32_MAX;

  uint32_t sandboxes = kNone;  ///< With those on disk, and those that it waits for.
  uint32_t checkpoints = kNone;
  uint32_t templates = kNone;
  uint32_t connections = kNone;  ///< A uid's, whatever its tenants.
  std::optional<uint64_t> storage;
  std::optional<uint64_t> memory;  ///< Of its sandboxes that are not on disk.
};

struct Config {
  std::string socket = default_socket();
  uint32_t socket_mode = 0600;
  std::string state_dir = default_state_dir();
  std::string cache_dir = default_cache_dir();
  std::string backend = "auto";
  std::vector<std::string> require_isolation;  ///< Empty allows any.
  std::vector<std::string> require_layers;
  JailConfig jail;
  bool batching = true;
  std::vector<uint32_t> proxy_uids;
  Quota quota;
  std::map<Owner, Quota> quotas;
  std::string audit_log;
  std::string log_level = "info";
  std::string log_format = "text";
  Limits limits;
  BuildLimits builds;
  WorkspaceLimits workspaces;
  VolumeLimits volumes;
  NetworkCeiling network;
  CheckpointConfig checkpoints;
  ParkingConfig parking;
  ForkConfig forks;
  /// By back end, where the file names one.
  std::map<std::string, std::string> binaries;
  std::string qemu_accel = "auto";
  std::vector<TemplateConfig> templates{TemplateConfig{}};

  /// Its own, or else its uid's, or else everybody's.
  const Quota& quota_of(const Owner& owner) const;
};

const std::vector<std::string_view>& backend_names();
/// Those of a jail.
const std::vector<std::string_view>& layer_names();
bool is_package_name(std::string_view name);
bool is_template_name(std::string_view name);
inline constexpr std::string_view kTemplateNameRule =
    "a template's name has up to 64 lower-case letters, digits, '_', '-' or '.'";

/// Throws a Failure that names the file, line and key. Relative paths are taken from the folder of `file`.
Config parse_config(std::string_view text, const std::string& file);
/// Reads `file`, or if that is empty the default file, which need not exist.
Config load_config(const std::string& file);
/// Throws a Failure that names the keys which differ, and which only a restart can change.
void require_reloadable(const Config& running, const Config& next);
/// Takes over the parts that can change. Only the loop's thread may read those; the others are not even written.
void reload(Config& running, const Config& next);
/// Applies --warm, --max and --warm-max to every template.
void override_sizes(Config& config, std::optional<uint32_t> warm, std::optional<uint32_t> max,
                    std::optional<uint32_t> warm_max = {});

/// A machine is charged its guest's memory, and this much for its VMM and its lane.
inline constexpr uint64_t kMemoryAllowance = 96 * kMiB;

/// Gives `limits.memory` its default. Where that limit is small, templates get less memory by default.
void fit_memory(Config& config, uint64_t host_memory);

}  // namespace sandpool
