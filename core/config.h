// The daemon's configuration, its defaults, and its TOML form.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/paths.h"
#include "core/units.h"

namespace sandpool {

inline constexpr uint32_t kMostSandboxes = 4096;  ///< Per template.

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
  uint64_t memory = 256 * kMiB;
  uint64_t disk = 2 * kGiB;
  std::vector<std::string> packages;
  std::map<std::string, std::string> env;
  std::string cwd;
  std::string user = "root";
  /// Shell commands run once, before the snapshot.
  std::vector<std::string> warmup{
      "python3 -c 'import json, os, re, subprocess'; bash -c 'ls -l / | cat'; git --version",
      // What the guest has read is shared by all clones. What each reads for itself is slow, and private.
      "find /usr/bin -type f -size -160k -exec cat {} + >/dev/null; /bin/echo"};
  /// Shell commands run in each clone before it counts as warm. A first run takes other paths than later ones.
  std::vector<std::string> prime{"/bin/echo", "/bin/echo ready"};
};

struct Limits {
  uint32_t parallel_starts = 0;  ///< 0 means one for each core.
  uint32_t queue = 1024;
  uint32_t connections = 4096;
  uint64_t memory = 0;  ///< 0 means half of the host's.
  Millis shrink_after = std::chrono::minutes(1);
  Millis wait = std::chrono::seconds(30);
  Millis ttl = std::chrono::hours(1);
  Millis start_timeout = std::chrono::seconds(60);
  Millis agent_timeout = std::chrono::seconds(30);
  Millis drain = std::chrono::seconds(10);
};

struct CheckpointConfig {
  uint64_t quota = 20 * kGiB;
  uint32_t max = 10000;
  /// For checkpoints that are kept unpacked, ready to be restored.
  uint64_t cache = 1 * kGiB;
  uint32_t templates = 16;
};

/// When a sandbox moves to disk. No time means never.
struct ParkingConfig {
  std::optional<Millis> paused_after = std::chrono::minutes(10);
  std::optional<Millis> idle_after;
  bool on_stop = true;
};

struct Config {
  std::string socket = default_socket();
  uint32_t socket_mode = 0600;
  std::string state_dir = default_state_dir();
  std::string cache_dir = default_cache_dir();
  std::string backend = "auto";
  std::vector<std::string> require_isolation;  ///< Empty allows any.
  bool batching = true;
  std::vector<uint32_t> proxy_uids;
  std::string log_level = "info";
  std::string log_format = "text";
  Limits limits;
  CheckpointConfig checkpoints;
  ParkingConfig parking;
  /// By back end, where the file names one.
  std::map<std::string, std::string> binaries;
  std::string qemu_accel = "auto";
  std::vector<TemplateConfig> templates{TemplateConfig{}};
};

const std::vector<std::string_view>& backend_names();
bool is_template_name(std::string_view name);
inline constexpr std::string_view kTemplateNameRule =
    "a template's name has up to 64 lower-case letters, digits, '_', '-' or '.'";

/// Throws a Failure that names the file, line and key. Relative paths are taken from the folder of `file`.
Config parse_config(std::string_view text, const std::string& file);
/// Reads `file`, or if that is empty the default file, which need not exist.
Config load_config(const std::string& file);
/// Applies --warm, --max and --warm-max to every template.
void override_sizes(Config& config, std::optional<uint32_t> warm, std::optional<uint32_t> max,
                    std::optional<uint32_t> warm_max = {});

}  // namespace sandpool
