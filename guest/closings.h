// Sees a guest's TCP connections to their end. gVisor cannot be saved while it has any, even one that its program has
// closed and that would only wait out a minute.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace sandpool::guest {

class Closings {
 public:
  void on_outbound(std::string_view frame);
  /// The peer's last word to a socket that nobody has open becomes a reset.
  void on_inbound(std::string& frame);
  /// Whether the guest has closed a connection and its peer has yet to.
  bool under_way() const;

 private:
  void note(uint16_t port, size_t flags, bool by_guest);

  /// By the guest's port, those that one side has closed: whether that was the guest.
  std::map<uint16_t, bool> half_closed_;
};

}  // namespace sandpool::guest
