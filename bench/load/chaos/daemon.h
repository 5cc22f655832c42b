// The daemon that a chaos run starts for itself, on a small disk that only the two of them can see.
#pragma once

#include "bench/load/chaos/chaos.h"
#include "io/child.h"

namespace sandpool::load::chaos {

class DaemonUnderTest {
 public:
  static constexpr uint64_t kDiskSize = 1 * kGiB;
  static constexpr uint64_t kMostClients = 96;

  /// Throws Failure. The daemon may not be listening yet.
  explicit DaemonUnderTest(const Plan& plan);
  DaemonUnderTest(const DaemonUnderTest&) = delete;
  DaemonUnderTest& operator=(const DaemonUnderTest&) = delete;
  ~DaemonUnderTest();

  /// It stays the daemon's until `stop`, even if the daemon ends.
  pid_t pid() const { return daemon_.value().pid(); }
  std::string socket() const { return folder_.path + "/socket"; }
  std::string disk() const { return folder_.path + "/disk"; }
  uint64_t most_machines() const { return most_machines_; }

  /// 0 if there is none.
  pid_t supervisor() const;
  /// Those of the daemon and of its supervisor, apart from the supervisor itself and its janitor.
  std::vector<pid_t> children() const;

  bool ended() const;
  /// Kills it, and starts another, unless it has ended by itself.
  void crash();
  /// Returns what was amiss with its end, if anything.
  std::vector<std::string> stop();
  /// Returns the path of its log, which then outlasts this object.
  std::string keep_log();

  /// Processes that the daemon started, directly or not, and that have lost their parent. Those that have ended are
  /// waited for and left out.
  std::vector<pid_t> orphans() const;

 private:
  struct Folder {
    Folder();
    Folder(const Folder&) = delete;
    Folder& operator=(const Folder&) = delete;
    ~Folder();

    std::string path;
    bool keep_log = false;
  };

  std::string log() const { return folder_.path + "/log"; }

  void start();

  Folder folder_;
  std::string backend_;
  uint64_t most_machines_;
  std::optional<io::Child> daemon_;
  Fd exit_;
};

/// None if it has gone.
std::vector<pid_t> children_of(pid_t parent);
uint64_t count_descriptors(pid_t daemon);
uint64_t count_cgroups(pid_t maker);
/// Throws if the daemon has ended.
Levels measure_levels(const DaemonUnderTest& subject);

}  // namespace sandpool::load::chaos
