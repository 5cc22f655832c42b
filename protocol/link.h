// A reliable byte stream between daemon and agent, over a wire that may be cut at any byte. It does no I/O.
#pragma once

#include <cstdint>

#include "core/byte_queue.h"
#include "core/units.h"

namespace sandpool::protocol {

/// The packet layout and the handshake are described in docs/architecture.md.
class Link {
 public:
  enum class Role { host, guest };

  static constexpr uint32_t kVersion = 1;
  static constexpr size_t kMaxPacket = 32 * kKiB;
  /// No more than this is on the wire unacknowledged, so no more than this is ever replayed.
  static constexpr size_t kReplayLimit = 1 * kMiB;

  struct Received {
    std::string bytes;
    bool greeted = false;    ///< A handshake ended: a guest must drop wire bytes that it has not yet written.
    bool new_epoch = false;  ///< All that was said before is void. `bytes` holds only what came after.
  };

  /// A host picks a new epoch for each boot or restore. A guest adopts its host's.
  explicit Link(Role role, uint64_t epoch = 0) : role_(role), epoch_(epoch) {}

  /// The host calls this on each new connection, with a number that the guest cannot have seen.
  /// `between_packets` promises that the guest is not in the middle of reading one.
  void connect(uint64_t nonce, bool between_packets = false);
  bool established() const { return established_; }
  uint32_t peer_version() const { return peer_version_; }

  void send(std::string_view bytes) { outgoing_.append(bytes); }
  /// Bytes sent that have not been put on the wire, and that have not been acknowledged.
  size_t unsent() const { return acknowledged_ + outgoing_.size() - sent_; }
  size_t held() const { return outgoing_.size(); }
  /// Of all the bytes that were sent in this epoch.
  uint64_t acknowledged() const { return acknowledged_; }

  /// Appends all that is ready for the wire.
  void take_wire(std::string& wire);
  /// A host throws Failure if the guest breaks the rules. A guest waits for the next handshake instead.
  Received receive(std::string_view wire);

 private:
  struct Header;

  void append_packet(std::string& wire, uint32_t magic, std::string_view payload);
  bool skip_to_packet();
  bool accept(const Header& header, std::string_view payload, Received& out);
  bool accept_greeting(const Header& header, std::string_view payload, Received& out);
  bool acknowledge(uint64_t offset);

  Role role_;
  uint64_t epoch_;
  uint64_t nonce_ = 0;
  uint32_t peer_version_ = 0;
  bool established_ = false;
  bool greeting_due_ = false;
  bool between_packets_ = false;

  ByteQueue outgoing_;  // starts at acknowledged_
  uint64_t acknowledged_ = 0;
  uint64_t sent_ = 0;
  uint64_t furthest_sent_ = 0;

  ByteQueue incoming_;
  uint64_t received_ = 0;
  uint64_t reported_ = 0;
};

}  // namespace sandpool::protocol
