// A sandbox's network. It passes frames between the agent and a helper without reading them, and trusts neither.
#pragma once

#include "channel/agent.h"
#include "io/stream.h"
#include "network/firewall.h"

namespace sandpool::network {

class GuestNetwork {
 public:
  /// The guest has its interface before any later call runs, and loses it with this object.
  GuestNetwork(HostNetwork& networks, std::shared_ptr<channel::Agent> agent, Firewall::Settings settings);
  GuestNetwork(const GuestNetwork&) = delete;
  GuestNetwork& operator=(const GuestNetwork&) = delete;
  ~GuestNetwork();

  /// Whether anything has gone to the guest since the last call.
  bool take_activity() { return std::exchange(active_, false); }

 private:
  /// One call and one helper. If either ends, both are replaced.
  struct Link {
    channel::Agent::CallId call = 0;
    std::shared_ptr<Helper> helper;
    std::optional<io::Stream> frames;
    std::optional<io::Watch> dials;
    std::optional<io::Watch> lookups;
    /// From the guest, which gets its credit once they have been written.
    std::vector<std::string> outbound;
    ByteQueue inbound;
    Lifetime lifetime;
  };

  void plug();
  void unplug();
  void replug(const std::string& why);
  void on_helper(std::shared_ptr<Helper> helper);
  void to_helper();
  void to_guest();
  template <class Question>
  std::optional<Question> hear(const io::Watch& from);
  void tell(const io::Watch& to, std::string_view answer, int fd = -1);

  HostNetwork& networks_;
  std::shared_ptr<channel::Agent> agent_;
  Firewall firewall_;
  std::unique_ptr<Link> link_;
  io::Timer retry_;
  TimePoint plugged_at_;
  Millis retry_delay_{0};
  bool active_ = false;
};

}  // namespace sandpool::network
