#include "protocol/link.h"

#include <bit>
#include <cstring>
#include <utility>

#include "core/error.h"

namespace sandpool::protocol {

static_assert(std::endian::native == std::endian::little, "packets are copied to the wire as they lie in memory");

struct Link::Header {
  uint32_t magic;
  uint32_t length;
  uint64_t offset;
  uint64_t ack;
};

namespace {

// None has a zero byte, so filler can neither start a packet nor complete one.
constexpr uint32_t kData = 0x44'4c'50'53;     // "SPLD"
constexpr uint32_t kHello = 0x48'4c'50'53;    // "SPLH"
constexpr uint32_t kWelcome = 0x57'4c'50'53;  // "SPLW"
constexpr uint32_t kTrailer = 0x45'4c'50'53;  // "SPLE"

constexpr size_t kHeaderSize = 24;
constexpr size_t kOverhead = kHeaderSize + sizeof kTrailer;
constexpr size_t kMaxPayload = Link::kMaxPacket - kOverhead;
constexpr size_t kAckEvery = Link::kReplayLimit / 8;

struct Greeting {
  uint64_t nonce;
  uint64_t epoch;
  uint64_t version;
};

template <class T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <class T>
T load(std::string_view bytes) {
  T value{};
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

}  // namespace

void Link::connect(uint64_t nonce, bool between_packets) {
  between_packets_ = between_packets;
  nonce_ = nonce;
  established_ = false;
  greeting_due_ = true;
  sent_ = acknowledged_;
  incoming_.clear();
}

void Link::append_packet(std::string& wire, uint32_t magic, std::string_view payload) {
  static_assert(sizeof(Header) == kHeaderSize);
  const Header header{magic, static_cast<uint32_t>(payload.size()), sent_, received_};
  wire.append(bytes_of(header)).append(payload).append(bytes_of(kTrailer));
  reported_ = received_;
}

void Link::take_wire(std::string& wire) {
  if (std::exchange(greeting_due_, false)) {
    // A guest may never learn of a cut. Zeros run out whatever packet it was reading, and spoil its trailer.
    if (role_ == Role::host && !between_packets_) wire.append(kMaxPacket, '\0');
    append_packet(wire, role_ == Role::host ? kHello : kWelcome, bytes_of(Greeting{nonce_, epoch_, kVersion}));
  }
  if (role_ == Role::guest && !established_) return;
  while (unsent() > 0 && sent_ - acknowledged_ < kReplayLimit) {
    const size_t in_flight = sent_ - acknowledged_;
    const auto payload = outgoing_.view().substr(in_flight, std::min(kMaxPayload, kReplayLimit - in_flight));
    append_packet(wire, kData, payload);
    sent_ += payload.size();
  }
  furthest_sent_ = std::max(furthest_sent_, sent_);
  if (received_ - reported_ >= kAckEvery) append_packet(wire, kData, {});
}

/// Drops what cannot start a packet. Returns whether a whole header is at the front.
bool Link::skip_to_packet() {
  const std::string_view bytes = incoming_.view();
  size_t start = 0;
  if (role_ == Role::guest) {
    start = std::min(bytes.find(bytes_of(kData)[0]), bytes.size());
  } else if (!established_) {
    // What precedes the welcome is the tail of the last connection. It may hold any bytes but the new nonce.
    const size_t nonce_at = bytes.find(bytes_of(nonce_), kHeaderSize);
    if (nonce_at == std::string_view::npos) {
      incoming_.consume(bytes.size() - std::min(bytes.size(), kHeaderSize + sizeof nonce_));
      return false;
    }
    start = nonce_at - kHeaderSize;
  }
  incoming_.consume(start);
  return incoming_.size() >= kHeaderSize;
}

Link::Received Link::receive(std::string_view wire) {
  Received out;
  incoming_.append(wire);
  while (skip_to_packet()) {
    const auto header = load<Header>(incoming_.view());
    const uint32_t greeting = role_ == Role::host ? kWelcome : kHello;
    const bool plausible = (header.magic == kData || header.magic == greeting) && header.length <= kMaxPayload;
    const size_t size = plausible ? kOverhead + header.length : 1;
    if (incoming_.size() < size) break;
    const bool good = plausible && load<uint32_t>(incoming_.view().substr(size - sizeof kTrailer)) == kTrailer &&
                      accept(header, incoming_.view().substr(kHeaderSize, header.length), out);
    incoming_.consume(size);
    if (good) continue;
    if (role_ == Role::host) throw Failure(Code::sandbox_lost, "the guest sent a packet that breaks the link's rules");
    established_ = false;
  }
  return out;
}

bool Link::accept(const Header& header, std::string_view payload, Received& out) {
  if (header.magic != kData) return accept_greeting(header, payload, out);
  if (!established_ || header.offset > received_ || !acknowledge(header.ack)) return false;
  // After a cut, each side replays from what it knows was acknowledged, which may be less than what arrived.
  payload.remove_prefix(std::min<uint64_t>(received_ - header.offset, payload.size()));
  out.bytes += payload;
  received_ += payload.size();
  return true;
}

bool Link::accept_greeting(const Header& header, std::string_view payload, Received& out) {
  if (payload.size() < sizeof(Greeting)) return false;
  const auto greeting = load<Greeting>(payload);
  if (role_ == Role::host) {
    if (established_ || greeting.epoch != epoch_ || greeting.nonce != nonce_) return false;
  } else {
    if (greeting.epoch != epoch_) {
      epoch_ = greeting.epoch;
      outgoing_.clear();
      acknowledged_ = furthest_sent_ = received_ = reported_ = 0;
      out.bytes.clear();
      out.new_epoch = true;
    }
    nonce_ = greeting.nonce;
    greeting_due_ = true;
    sent_ = acknowledged_;
  }
  peer_version_ = static_cast<uint32_t>(greeting.version);
  out.greeted = true;
  established_ = acknowledge(header.ack);
  return established_;
}

bool Link::acknowledge(uint64_t offset) {
  if (offset < acknowledged_ || offset > furthest_sent_) return false;
  outgoing_.consume(offset - acknowledged_);
  acknowledged_ = offset;
  sent_ = std::max(sent_, offset);
  return true;
}

}  // namespace sandpool::protocol
