// A sandbox's network. It passes frames between the agent and a helper without reading them, and trusts neither.
#pragma once

#include "channel/agent.h"
#include "io/stream.h"
#include "network/proxy_link.h"
#include "network/rate_limit.h"

namespace sandpool::network {

class GuestNetwork {
 public:
  /// The guest has its interface before any later call runs, and loses it with this object.
  /// It starts with the helpers that have `survived`, if there are any.
  GuestNetwork(HostNetwork& host, std::shared_ptr<channel::Agent> agent, Firewall::Settings settings,
               HelperSupervision supervision, SurvivingHelpers survived);
  GuestNetwork(const GuestNetwork&) = delete;
  GuestNetwork& operator=(const GuestNetwork&) = delete;
  ~GuestNetwork();

  /// Whether anything has gone to the guest since the last call.
  bool take_activity() { return std::exchange(active_, false); }

 private:
  /// One call, one helper, and perhaps one proxy. If any ends, all are replaced.
  struct Session {
    explicit Session(io::Loop& loop) : ended(loop), outbound_timer(loop), inbound_timer(loop), answers(loop) {}

    io::Promise<std::string> ended;  ///< With the reason.
    channel::Agent::CallId call = 0;
    std::shared_ptr<Helper> helper;
    std::optional<io::Stream> frames;
    std::optional<io::Watch> dials;
    std::optional<io::Watch> lookups;
    /// From the guest, which gets its credit once they have been written.
    std::deque<std::string> outbound;
    ByteQueue inbound;
    io::Timer outbound_timer;
    io::Timer inbound_timer;
    std::optional<ProxyLink> proxy;
    io::Gate answers;
  };

  io::Task<> keep_connected();
  /// Gives the reason for its end.
  io::Task<std::string> run_session();
  void end_session();
  io::Task<> answer(Lookup lookup);
  void on_helper(std::shared_ptr<Helper> helper);
  void ask_guest_to_trust();
  ProxyLink& proxy();
  void answer(const Dial& dial);
  uint64_t bandwidth() const;
  void to_helper();
  void to_guest();
  template <class Question>
  std::optional<Question> hear(const io::Watch& from);
  void tell(const io::Watch& to, std::string_view answer, int fd = -1);

  HostNetwork& host_;
  std::shared_ptr<channel::Agent> agent_;
  Firewall firewall_;
  HelperSupervision supervision_;
  SurvivingHelpers survived_;
  std::unique_ptr<Session> session_;
  RateLimit sending_;
  RateLimit receiving_;
  bool active_ = false;
  io::Gate tasks_;
};

}  // namespace sandpool::network
