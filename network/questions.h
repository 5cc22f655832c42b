// What sandpool-net asks the daemon, one datagram each. A helper can outlive its daemon, so a change here needs a new
// `kHelpersVersion`.
#pragma once

#include "core/address.h"

namespace sandpool::network {

// Its descriptors. The first carries the guest's frames.
inline constexpr int kFramesFd = 0;
inline constexpr int kDialFd = 3;
inline constexpr int kLookupFd = 4;
/// When those three have closed, the next daemon sends new ones on this.
inline constexpr int kHandoverFd = 5;

inline constexpr size_t kMostSockets = 1024;
/// Their answers fit in a socket's buffer together.
inline constexpr size_t kMostLookups = 128;

/// It is answered at once, with an errno as an int. With 0 comes a socket that is connected, or on its way there.
struct Dial {
  /// It is asked anew for the first datagram that looks like the start of QUIC.
  enum Kind : uint16_t { stream, datagrams, quic };

  Address address;
  uint16_t port = 0;
  Kind kind = stream;
};

/// In place of that errno: the socket leads to the proxy. `NewConnection` says how it behaves.
inline constexpr int kThroughProxy = -1;

struct Lookup {
  uint32_t id = 0;
  uint32_t version = 0;  ///< Of the addresses that are wanted: 4, 6, or anything else for none.
  std::array<char, 256> name{};
};

struct Found {
  /// As in DNS. musl would wait for its timeout after REFUSED, so a name that is refused is `unknown`.
  enum Outcome : uint32_t { exists = 0, failed = 2, unknown = 3 };

  uint32_t id = 0;
  Outcome outcome = unknown;
  uint32_t count = 0;
  std::array<Address, 8> addresses{};  ///< With the longest name, they still fit in 512 bytes.
};

}  // namespace sandpool::network
