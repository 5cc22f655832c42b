// The layers of confinement that this host offers, and starting a program inside all of them.
#pragma once

#include <mutex>

#include "config/config.h"
#include "jail/cgroups.h"
#include "jail/policy.h"
#include "supervisor/supervisor.h"

namespace sandpool::jail {

struct ResourceLimits {
  uint64_t vcpus = 1;
  uint64_t memory = 512 * kMiB;
  uint64_t tasks = 8;
  uint64_t largest_file = 0;
  uint64_t room = 16 * kMiB;  ///< For the files that it makes.
};

/// A finished policy, whose filter is compiled once for each limit on a file's size. Any thread may use it.
class Rules {
 public:
  explicit Rules(Policy policy) : policy_(std::move(policy)) {}

  const Policy& policy() const { return policy_; }
  std::string filter(uint64_t largest_file) const;

 private:
  Policy policy_;
  mutable std::mutex mutex_;
  mutable std::map<uint64_t, std::string> filters_;
};

class Jail {
 public:
  /// Tries each layer, and changes nothing on the host.
  explicit Jail(const Config& config);
  /// This process's own, which is made for the first configuration that has one.
  static Jail& of(const Config& config);

  /// For a daemon, before it has threads or children: it may move itself to another cgroup.
  void claim_cgroups() { claim_controllers(controllers_, missing_); }
  /// Does without a layer from now on.
  void give_up(const std::string& layer, const std::string& why);

  /// How the paths start of the cgroups that are named for that process.
  std::vector<std::string> cgroups_of(pid_t maker) const { return cgroup_prefixes(controllers_, maker); }

  const JailConfig& config() const { return config_; }
  const MissingLayers& missing_layers() const { return missing_; }
  bool has(std::string_view layer) const { return !missing_.contains(layer); }
  /// None if jailed processes keep the daemon's uid.
  std::optional<uid_t> uid_for(pid_t process) const;
  /// For `path`, with whatever else the configuration lets programs read. Null if the jail is off.
  std::shared_ptr<const Rules> rules_for(const std::string& path, Policy policy) const;

  // Any thread may use the rest, which blocks.
  // With a `parent`, a cgroup or a process is that supervisor's, and can outlive the daemon.
  std::unique_ptr<Cgroup> make_cgroup(const ResourceLimits& bounds, supervisor::Supervisor* parent = nullptr) const;
  /// The invocation's folder must be the program's alone, or else be `/`. Without `rules`, only the cgroup applies.
  /// Throws Failure, and leaves no process, if any step fails. A fork server's PID namespace has a `first` process too.
  std::unique_ptr<io::Child> start(const io::Invocation& invocation, const Rules* rules, const ResourceLimits& bounds,
                                   const Cgroup* cgroup, supervisor::Supervisor* parent = nullptr,
                                   std::unique_ptr<io::Child>* first = nullptr) const;
  /// For one that has namespaces, and is in its root folder.
  void empty_root_of(pid_t process) const;
  /// Like `io::run_tool`, in a jail and a cgroup of its own.
  std::string run_tool(const io::Invocation& invocation, const Policy& policy, const ResourceLimits& bounds,
                       io::ToolOptions options = {}) const;

 private:
  void try_layers();

  JailConfig config_;
  std::string disk_;
  MissingLayers missing_;
  Controllers controllers_;
};

/// Where and within what a machine's process runs.
struct Confinement {
  const Jail* jail = nullptr;
  std::shared_ptr<const Rules> rules;
  ResourceLimits bounds;
};

}  // namespace sandpool::jail
