// The processes that carry a guest's network, sandpool-net and sandpool-proxy, each in its jail.
#pragma once

#include "jail/jail.h"

namespace sandpool::network {

/// Of all that the daemon and a helper say to each other. A helper of another version is replaced, and not taken over.
inline constexpr uint64_t kHelpersVersion = 3;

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
  uint64_t version = 1;

  void fields(auto& v) {
    v.required("rules", rules);
    v.required("cgroup", cgroup);
    v.optional("version", version);
  }
};

/// Datagrams. The first end is the daemon's, and does not block.
std::pair<Fd, Fd> message_pair();

/// Making and destroying one both block.
struct HelperProcess {
  HelperProcess() = default;
  HelperProcess(const HelperProcess&) = delete;
  HelperProcess& operator=(const HelperProcess&) = delete;
  virtual ~HelperProcess() = default;

  std::unique_ptr<jail::Cgroup> cgroup;
  std::unique_ptr<io::Child> child;  // after its cgroup, so that it ends first

 protected:
  /// Its socket for a handover takes the place of `handover_fd` among the invocation's descriptors.
  void start(const jail::Jail& jail, const jail::Rules* rules, io::Invocation invocation, int handover_fd,
             std::string_view kind, const HelperSupervision& supervision);
  /// For one that has outlived a daemon, with its connections. If it has ended, its new `sockets` show that.
  void take_over(supervisor::Supervisor& supervisor, const supervisor::Survivor& survivor,
                 std::span<const int> sockets);
};

/// sandpool-net.
struct Helper : HelperProcess {
  static constexpr std::string_view kKind = "network";

  Helper(const jail::Jail& jail, const HelperSupervision& supervision);
  Helper(supervisor::Supervisor& supervisor, const supervisor::Survivor& survivor);

  // The daemon's ends of the descriptors in questions.h. The last two do not block.
  Fd frames;
  Fd dials;
  Fd lookups;

 private:
  /// Gives the helper's ends.
  std::array<Fd, 3> open_sockets();
};

/// sandpool-proxy.
struct Proxy : HelperProcess {
  static constexpr std::string_view kKind = "proxy";

  /// `their_control` is the second of a `message_pair`.
  Proxy(const jail::Jail& jail, const HelperSupervision& supervision, const Fd& their_control);
  Proxy(supervisor::Supervisor& supervisor, const supervisor::Survivor& survivor);

  Fd control;  ///< The daemon's end, if it was taken over.
};

/// Either may be null.
struct SurvivingHelpers {
  std::shared_ptr<Helper> helper;
  std::shared_ptr<Proxy> proxy;
};

/// A new key and its certificate, in PEM. Blocks.
std::string make_authority(const jail::Jail& jail);

}  // namespace sandpool::network
