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
/// If that has moved the daemon to a cgroup of its own: a descriptor. When its last copy is closed, the machines are
/// killed and the daemon's first cgroup is put back as it was. Otherwise -1.
int cgroup_claim();
/// A daemon that this process starts is to have no copy of that.
void keep_cgroup_claim_private();
std::vector<std::string> cgroup_prefixes(const Controllers& controllers, pid_t maker);
/// Kills what is in it, too. Blocks.
void remove_cgroup(const std::string& path);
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

/// What a later daemon needs to take a cgroup over.
struct CgroupPaths {
  std::vector<std::string> folders;
  std::string weight;
  std::string memory_events;

  void fields(auto& v) {
    v.required("folders", folders);
    v.required("weight", weight);
    v.required("memory_events", memory_events);
  }
};

/// A folder in each hierarchy. Making and removing them blocks.
class Cgroup {
 public:
  /// Any daemon removes it once the process `maker` has ended.
  Cgroup(const Controllers& controllers, const CgroupLimits& allowance, pid_t maker);
  /// Takes one over. No process can be started in it.
  explicit Cgroup(CgroupPaths paths);
  Cgroup(const Cgroup&) = delete;
  Cgroup& operator=(const Cgroup&) = delete;

  const CgroupPaths& paths() const { return paths_; }
  std::vector<std::string> task_lists() const;
  std::string unified_folder() const;
  /// A process with one thread joins by writing 0 to each.
  std::vector<Fd> open_member_lists() const;
  bool holds(pid_t process) const;
  /// A process's own priority counts only within its cgroup.
  void yield_cpu(bool yielding) const;
  /// Of a core.
  void set_cpu_limit(uint64_t percent) const;
  bool ran_out_of_memory() const;

 private:
  /// Its end kills what is still in it.
  struct Folder {
    Folder(std::string path, bool unified) : path(std::move(path)), unified(unified) {}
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
  CgroupPaths paths_;
};

}  // namespace sandpool::jail
