// The link, over a wire that is cut at random bytes.
#include "protocol/link.h"

#include "tests/support/checks.h"

namespace sandpool::testing {
namespace {

using protocol::Link;

struct Wire {
  Link host{Link::Role::host, 7};
  Link guest{Link::Role::guest};
  std::string down;  // written, and not yet read
  std::string up;
  std::string host_got;
  std::string guest_got;
  uint64_t nonce = 0x5eed'0123'4567'89ab;
  int epochs = 0;

  void to_guest(size_t bytes) {
    host.take_wire(down);
    const auto received = guest.receive(down.substr(0, bytes));
    down.erase(0, bytes);
    if (received.new_epoch) guest_got.clear();
    epochs += received.new_epoch ? 1 : 0;
    guest_got += received.bytes;
  }

  void to_host(size_t bytes) {
    guest.take_wire(up);
    host_got += host.receive(up.substr(0, bytes)).bytes;
    up.erase(0, bytes);
  }

  /// The guest is not told. Some of what it wrote is lost, and the rest turns up on the new connection.
  void cut(size_t lost) {
    down.clear();
    up.erase(0, lost);
    host.connect(nonce += 0x0101'0101'0101);
  }

  void flush() {
    for (int i = 0; i < 20; ++i) {
      to_guest(SIZE_MAX);
      to_host(SIZE_MAX);
    }
  }
};

TEST_CASE("the link loses and repeats nothing under seeded cuts") {
  Dice dice(GENERATE(range(0, 40)));
  Wire wire;
  wire.cut(0);
  wire.flush();
  std::string host_said;
  std::string guest_said;
  const auto amount = [&] { return dice.below(size_t{1} << dice.below(18)); };
  for (int step = 0; step < 300; ++step) {
    const size_t choice = dice.below(21);
    if (choice < 6) {
      const std::string data = dice.bytes(amount());
      (choice < 3 ? wire.host : wire.guest).send(data);
      (choice < 3 ? host_said : guest_said) += data;
    } else if (choice < 20) {
      choice < 13 ? wire.to_guest(amount()) : wire.to_host(amount());
    } else {
      wire.cut(amount());
    }
  }
  wire.flush();
  CHECK((wire.guest_got == host_said));
  CHECK((wire.host_got == guest_said));
  CHECK(wire.epochs == 1);
}

TEST_CASE("the link resumes after a cut at each byte of a packet") {
  for (size_t at = 0; at < 40; ++at) {
    Wire wire;
    wire.cut(0);
    wire.flush();
    wire.host.send("request");
    wire.guest.send("reply");
    wire.to_guest(at);
    wire.to_host(at);
    wire.cut(at % 3);
    wire.flush();
    CHECK(wire.guest_got == "request");
    CHECK(wire.host_got == "reply");
  }
}

TEST_CASE("a new epoch voids what a restored guest was saying") {
  Wire wire;
  wire.cut(0);
  wire.flush();
  wire.guest.send("stale");
  wire.host.send("half a packet");
  wire.to_guest(30);
  wire.host = Link(Link::Role::host, 8);
  wire.cut(0);
  wire.host.send("fresh");
  wire.flush();
  CHECK(wire.epochs == 2);
  CHECK(wire.guest_got == "fresh");
  CHECK(wire.host_got.empty());
  CHECK(wire.host.peer_version() == Link::kVersion);
}

TEST_CASE("replay is bounded when the peer acknowledges nothing") {
  Wire wire;
  wire.cut(0);
  wire.host.send(std::string(3 * Link::kReplayLimit, 'x'));
  wire.to_guest(SIZE_MAX);
  wire.to_guest(SIZE_MAX);
  CHECK(wire.guest_got.size() == Link::kReplayLimit);
}

TEST_CASE("the host refuses a guest that breaks the link") {
  Wire wire;
  wire.cut(0);
  wire.flush();
  wire.guest.send("x");
  wire.guest.take_wire(wire.up);
  wire.up[GENERATE(0, 7, 8, 16, 25)] ^= 0x40;  // the magic, length, offset, acknowledgement and trailer
  CHECK(error_of([&] { wire.to_host(SIZE_MAX); }).code == Code::sandbox_lost);
}

}  // namespace
}  // namespace sandpool::testing
