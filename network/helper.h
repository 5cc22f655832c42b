// The process of a guest's network helper, sandpool-net, in its jail.
#pragma once

#include "jail/jail.h"

namespace sandpool::network {

/// It can use the sockets that it is given, but make none, and aim none elsewhere.
jail::Policy helper_policy();

/// For a helper that is to outlive the daemon if its machine does.
struct HelperSupervision {
  supervisor::Supervisor* supervisor = nullptr;
  pid_t machine = 0;
  std::shared_ptr<Fd> journal;  ///< The machine's.
  std::vector<std::string> rules;
};

struct HelperLabel {
  std::vector<std::string> rules;
  jail::CgroupPaths cgroup;

  void fields(auto& v) {
    v.required("rules", rules);
    v.required("cgroup", cgroup);
  }
};

/// Making and destroying one both block.
struct Helper {
  static constexpr std::string_view kKind = "network";

  Helper(const jail::Jail& jail, const HelperSupervision& supervision);
  /// Takes over one that has outlived a daemon, with its connections. If it has ended, its sockets show that.
  Helper(supervisor::Supervisor& supervisor, const supervisor::Survivor& survivor);

  // The daemon's ends of the descriptors in questions.h. The last two do not block.
  Fd frames;
  Fd dials;
  Fd lookups;
  std::unique_ptr<jail::Cgroup> cgroup;
  std::unique_ptr<io::Child> child;  // after its cgroup, so that it ends first

 private:
  /// Gives the helper's ends.
  std::array<Fd, 3> open_sockets();
};

}  // namespace sandpool::network
