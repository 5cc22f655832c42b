// The daemon's side of the channel, against a scripted guest that does not always keep the rules.
#include "pool/agent.h"

#include <unistd.h>

#include "io/unix_socket.h"
#include "protocol/replies.h"
#include "tests/support/checks.h"
#include "vmm/storage.h"

namespace sandpool::testing {
namespace {

using protocol::Map;
namespace wire = protocol::guest;

Map in_lane(uint64_t slot, uint64_t bytes) { return {{"id", 1}, {"event", "data"}, {"slot", slot}, {"bytes", bytes}}; }

struct ScriptedGuest {
  ScriptedGuest() {
    auto ends = io::socket_pair();
    stream.emplace(loop, std::move(ends.second),
                   io::Stream::Events{.on_data = [this](std::string_view bytes) { receive(bytes); },
                                      .on_end = [] {},
                                      .on_broken = [] {},
                                      .gather = [this](std::string& out) { link.take_wire(out); }});
    agent.emplace(loop,
                  pool::Agent::Events{[&](const auto& done) { done(std::move(ends.first)); },
                                      [this](const std::string& why) { lost = why; }},
                  true, Fd(dup(lane.get())));
  }

  void receive(std::string_view bytes) {
    frames.feed(link.receive(bytes).bytes);
    while (auto frame = frames.next()) heard.emplace_back(frame->value());
    stream.value().output();
  }

  void say(const Map& frame) {
    std::string bytes;
    protocol::append_frame(bytes, frame);
    link.send(bytes);
    stream.value().output();
  }

  void hear(size_t count) {
    loop.run_until([&] { return heard.size() >= count; });
  }
  std::string why_lost() {
    loop.run_until([&] { return !lost.empty(); });
    return lost;
  }
  pool::Agent& host() { return agent.value(); }

  io::Loop loop;
  Fd lane = vmm::fixed_size_memory("lane", wire::kLaneSize);
  protocol::Link link{protocol::Link::Role::guest};
  protocol::FrameReader frames;
  std::vector<protocol::Value> heard;
  std::string lost;
  std::optional<io::Stream> stream;
  std::optional<pool::Agent> agent;
};

TEST_CASE_METHOD(ScriptedGuest, "calls made in one turn leave in one write") {
  for (int i = 0; i < 100; ++i) host().call("ping", {}, {});
  hear(100);
  CHECK(host().counters().frames_sent == 100);
  CHECK(host().counters().writes == 1);
}

TEST_CASE_METHOD(ScriptedGuest, "input stops at the credit that the guest gave") {
  host().write(host().call("exec", {}, {}), std::string(kMiB, 'x'));  // takes the lane
  bool room = false;
  const auto id = host().call("exec", {}, {.on_input_room = [&] { room = true; }});
  const std::string plenty(4 * kMiB, 'x');
  CHECK(host().write(id, plenty) == wire::kInputWindow);
  CHECK(host().write(id, plenty) == 0);
  hear(1);
  say({{"id", id}, {"event", "credit"}, {"bytes", UINT64_MAX}});
  loop.run_until([&] { return room; });
  CHECK(host().write(id, plenty) == wire::kMaxInputWindow);
}

TEST_CASE_METHOD(ScriptedGuest, "a guest that floods past its credit is lost") {
  size_t received = 0;
  const auto id = host().call(
      "exec", {}, {.on_output = [&](std::string_view /*event*/, const std::string& data) { received += data.size(); }});
  hear(1);
  for (int i = 0; i < 10; ++i) say(protocol::event_frame(id, "stdout", std::string(wire::kMaxChunk, 'x')));
  CHECK_THAT(why_lost(), Contains("more than its credit"));
  CHECK(received <= wire::kOutputWindow);
}

TEST_CASE_METHOD(ScriptedGuest, "a guest that talks nonsense is lost") {
  host().call("ping", {}, {});
  hear(1);
  say(GENERATE(Map{{"id", 99}, {"result", Map{}}}, Map{{"id", 1}}, Map{{"id", "x"}}, Map{{"id", 1}, {"event", "other"}},
               Map{{"event", "lane_free"}}, in_lane(0, kMiB), in_lane(4, kMiB), in_lane(2, 0),
               in_lane(2, wire::kLaneSlot + 1), in_lane(UINT64_MAX, UINT64_MAX)));
  CHECK_THAT(why_lost(), Contains("broke the protocol"));
}

TEST_CASE_METHOD(ScriptedGuest, "a silent guest is lost") {
  host().expect_heartbeat(Millis(30));
  CHECK_THAT(why_lost(), Contains("did not answer"));
}

TEST_CASE_METHOD(ScriptedGuest, "transfers beyond the limit wait their turn") {
  bool ended = false;
  for (size_t i = 0; i <= pool::Agent::kMaxTransfers; ++i)
    host().call("read_file", {}, {.on_done = [&](const auto& /*outcome*/) { ended = true; }});
  hear(pool::Agent::kMaxTransfers);
  say(protocol::result_frame(1, Map{}));
  loop.run_until([&] { return ended; });
  host().call("ping", {}, {});
  hear(pool::Agent::kMaxTransfers + 1);
  CHECK(heard.back()["op"].text() == "ping");
  host().abandon(1);
  hear(pool::Agent::kMaxTransfers + 2);
  CHECK(heard.back()["id"].number() == pool::Agent::kMaxTransfers + 1);
}

TEST_CASE_METHOD(ScriptedGuest, "output from the lane is copied once and keeps its place and its slot") {
  std::vector<std::string> pieces;
  host().call("read_file", {},
              {.on_output = [&](auto /*event*/, std::string data) { pieces.push_back(std::move(data)); }});
  hear(1);
  const auto fill = [&](char letter) {
    REQUIRE(pwrite(lane.get(), std::string(kMiB, letter).data(), kMiB, 2 * wire::kLaneSlot) == kMiB);
  };
  fill('a');
  say(in_lane(2, kMiB));
  say(protocol::event_frame(1, "data", "next"));
  loop.run_until([&] { return pieces.size() == 2; });
  fill('b');
  CHECK((pieces == std::vector<std::string>{std::string(kMiB, 'a'), "next"}));
  say(in_lane(2, kMiB));  // it has not been consumed
  CHECK_THAT(why_lost(), Contains("slot 2"));
}

TEST_CASE_METHOD(ScriptedGuest, "a trickle of input after bulk is announced though it never pauses") {
  const auto id = host().call("exec", {}, {});
  size_t sent = host().write(id, std::string(256 * kKiB, 'x'));
  const auto announced = [&] { return !heard.empty() && heard.back()["op"].text() == "lane"; };
  while (!announced() && sent < wire::kLaneSlot) {
    sent += host().write(id, "y");
    bool turned = false;
    loop.post([&] { turned = true; });
    loop.run_until([&] { return turned; });
  }
  REQUIRE(announced());
  std::string slot(heard.back()["bytes"].number(), '\0');
  REQUIRE(slot.size() < wire::kLaneSlot);
  REQUIRE(pread(lane.get(), slot.data(), slot.size(), 0) > 0);
  CHECK((slot == std::string(256 * kKiB, 'x') + std::string(slot.size() - 256 * kKiB, 'y')));
}

}  // namespace
}  // namespace sandpool::testing
