// Control groups for machines, in either version, directly below the daemon's own.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "core/fd.h"

namespace sandpool::jail {

struct Controller {
  std::string folder;  ///< The daemon's cgroup.
  bool unified = false;
};
/// By layer: `cpu`, `memory`, `pids` and `io`.
using Controllers = std::map<std::string, Controller, std::less<>>;
/// For each layer that is lacking, the cause and the remedy.
using MissingLayers = std::map<std::string, std::string, std::less<>>;

/// From the texts of /proc/self/mountinfo and /proc/self/cgroup.
Controllers locate_controllers(std::string_view mounts, std::string_view membership);
/// Those that this process could use. It changes nothing.
Controllers usable_controllers(MissingLayers& lacks);
/// Gets them ready, drops any that then fails, and removes the cgroups that dead daemons left.
void claim_controllers(Controllers& controllers, MissingLayers& lacks);
/// "MAJOR:MINOR" of the whole disk that holds `path` or would, or empty.
std::string disk_under(std::string path);

struct CgroupLimits {
  uint64_t cpu_percent = 100;
  uint64_t memory = 0;
  uint64_t tasks = 0;
  std::string disk;  ///< With none, the two rates do not apply.
  uint64_t disk_rate = 0;
  uint64_t disk_ops = 0;
};

/// A folder in each hierarchy. Making and removing them blocks.
class Cgroup {
 public:
  Cgroup(const Controllers& controllers, const CgroupLimits& allowance);
  Cgroup(const Cgroup&) = delete;
  Cgroup& operator=(const Cgroup&) = delete;

  std::vector<std::string> task_lists() const;
  std::string unified_folder() const;
  /// A process with one thread joins by writing 0 to each.
  std::vector<Fd> open_member_lists() const;
  bool holds(pid_t process) const;
  /// A process's own priority counts only within its cgroup.
  void yield_cpu(bool yielding) const;
  bool ran_out_of_memory() const;

 private:
  /// Its end kills what is still in it.
  struct Folder {
    Folder(std::string path, bool unified);
    Folder(const Folder&) = delete;
    Folder& operator=(const Folder&) = delete;
    ~Folder();

    void set(std::string_view file, const std::string& value) const;
    bool has(std::string_view file) const;

    std::string path;
    bool unified;
  };

  void limit_cpu(const Folder& folder, uint64_t percent);
  void limit_memory(const Folder& folder, uint64_t bytes);

  std::map<std::string, Folder> folders_;
  Fd weight_;  // kept open, so that a lack of descriptors cannot leave a leased machine yielding
  bool weight_is_unified_ = false;
  std::string memory_events_;
};

}  // namespace sandpool::jail
