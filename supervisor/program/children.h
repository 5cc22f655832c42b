// The supervisor's children, and the descriptors that it keeps open for each.
#pragma once

#include <functional>

#include "supervisor/messages.h"
#include "supervisor/wire.h"

namespace sandpool::supervisor {

/// A child that it knows is waited for only by `end`, so its id cannot pass to another while the daemon uses it.
class Children {
 public:
  /// One that nobody has claimed in this time is killed: a fork server has made it unasked, or its start has failed.
  static constexpr Millis kLongestUnclaimed = std::chrono::minutes(1);
  /// Likewise for one that has ended.
  static constexpr Millis kLongestZombie{1000};

  pid_t start(Start order, const std::vector<Fd>& files);
  void claim(pid_t pid);
  void keep(Holding holding, std::vector<Fd> files);
  std::pair<Holding, std::vector<int>> describe(pid_t pid);
  Fd open_memory(pid_t pid);
  Ended end(pid_t pid);

  std::vector<uint64_t> pids() const;
  bool empty() const { return known_.empty(); }
  /// Call this about once a second.
  void end_strays();
  /// The daemon has gone. Kills all that no journal asks to keep.
  void end_unwanted();

 private:
  struct Child {
    Holding holding;
    Files files;
  };

  Child& find(pid_t pid);

  std::map<pid_t, Child> known_;
  std::map<pid_t, TimePoint> strays_;  ///< With the time when each was first seen.
  FileTable files_;
};

/// Kills every child of this process but those that it is to `spare`, and waits for them.
void end_all_children(const std::function<bool(pid_t)>& spare);

}  // namespace sandpool::supervisor
