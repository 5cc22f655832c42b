// Follows a guest's TCP connections by their frames, so that they can be reset. gVisor cannot be saved while it has
// any, even one that its program has closed and that would only wait out a minute.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "core/units.h"

namespace sandpool::guest {

class Connections {
 public:
  using Send = std::function<void(std::string_view frame)>;

  void on_outbound(std::string_view frame);
  /// The peer's last word to a socket that nobody has open becomes a reset. The peer then waits for the answer that
  /// this returns.
  std::optional<std::string> on_inbound(std::string& frame);

  bool empty() const { return all_.empty(); }
  /// Sends each a reset, and then a probe. A connection counts as gone once the guest answers that with a reset.
  void send_resets(const Send& send) const;
  /// Likewise for those in TIME-WAIT, which ignore a reset. It works for IPv4 alone.
  void cut_waits_short(const Send& send, const std::function<void()>& await_answers) const;

 private:
  /// As the guest's frames have them.
  struct Ends {
    std::string addresses;
    uint16_t own_port = 0;
    uint16_t peer_port = 0;
    auto operator<=>(const Ends&) const = default;  // NOLINT(modernize-use-nullptr): it takes the 0 of `<=>` for one
  };
  struct Connection {
    std::string link_header;
    uint32_t sent = 0;
    uint32_t expected = 0;
    bool guest_closed_first = false;
    bool peer_closed = false;
    bool guest_closed = false;
    TimePoint active;
  };

  static Ends ends_of(std::string_view frame, size_t tcp, bool outbound);
  static std::string segment(const Ends& ends, const Connection& connection, uint8_t flags, uint32_t sequence);
  void forget_old();

  std::map<Ends, Connection> all_;
  size_t tidy_at_ = 0;
};

}  // namespace sandpool::guest
