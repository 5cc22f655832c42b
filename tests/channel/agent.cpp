// The daemon's side of the channel, against a scripted guest that does not always keep the rules.
#include "channel/agent.h"

#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "io/files.h"
#include "io/unix_socket.h"
#include "protocol/replies.h"
#include "tests/support/skips.h"

namespace sandpool::testing {
namespace {

using protocol::Map;
namespace wire = protocol::guest;

Map in_lane(uint64_t slot, uint64_t bytes) { return {{"id", 1}, {"event", "data"}, {"slot", slot}, {"bytes", bytes}}; }

void pass(io::Loop& loop, Millis time) {
  bool passed = false;
  io::Timer timer(loop);
  timer.after(time, [&] { passed = true; });
  loop.run_until([&] { return passed; });
}

struct ScriptedGuest {
  ScriptedGuest() {
    auto ends = io::socket_pair();
    stream.emplace(loop, std::move(ends.second),
                   io::Stream::Events{.on_data = [this](std::string_view bytes) { receive(bytes); },
                                      .on_end = [] {},
                                      .on_broken = [] {},
                                      .gather = [this](std::string& out) { link.take_wire(out); }});
    host_end = std::move(ends.first);
    agent.emplace(loop,
                  channel::Agent::Events{[this] {
                                           if (++dials > 1) throw Failure(Code::unavailable, "nothing listens");
                                           return std::move(host_end);
                                         },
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
  channel::Agent& host() { return agent.value(); }

  io::Loop loop = loop_or_skip();
  Fd lane = io::fixed_size_memory("lane", wire::kLaneSize);
  protocol::Link link{protocol::Link::Role::guest};
  protocol::FrameReader frames;
  std::vector<protocol::Value> heard;
  std::string lost;
  Fd host_end;
  int dials = 0;
  std::optional<io::Stream> stream;
  std::optional<channel::Agent> agent;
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

TEST_CASE_METHOD(ScriptedGuest, "a guest that floods with events that cost no credit is lost") {
  host().abandon(host().call("read_file", {}, {}));
  hear(2);
  const Map event = GENERATE(Map{{"id", 1}, {"event", "credit"}, {"bytes", 1}}, in_lane(2, kMiB));
  for (size_t i = 0; i <= channel::Agent::kFreeEvents; ++i) say(event);
  CHECK_THAT(why_lost(), Contains("floods"));
}

TEST_CASE_METHOD(ScriptedGuest, "a guest may give credit for each byte of input") {
  bool ended = false;
  const auto id = host().call("exec", {}, {.on_done = [&](const auto& /*outcome*/) { ended = true; }});
  const size_t taken = host().write(id, std::string(4 * channel::Agent::kFreeEvents, 'x'));
  hear(2);
  for (size_t i = 0; i < taken; ++i) say({{"id", id}, {"event", "credit"}, {"bytes", 1}});
  say(protocol::result_frame(id, Map{}));
  loop.run_until([&] { return ended || !lost.empty(); });
  CHECK(lost.empty());
}

TEST_CASE_METHOD(ScriptedGuest, "a guest that pads its events is lost") {
  host().call("exec", {}, {});
  hear(1);
  const auto [event, field] = GENERATE(std::pair{"stdout", "more"}, std::pair{"credit", "data"});
  say({{"id", 1}, {"event", event}, {field, std::string(4 * kKiB, 'x')}});
  CHECK_THAT(why_lost(), Contains("padded"));
}

TEST_CASE_METHOD(ScriptedGuest, "a call gets only the output that its op has") {
  const auto [op, event] =
      GENERATE(std::pair{"stat", "stdout"}, std::pair{"exec", "data"}, std::pair{"read_file", "stderr"});
  host().call(op, {}, {});
  hear(1);
  say(protocol::event_frame(1, event, "x"));
  CHECK_THAT(why_lost(), Contains("no such event"));
}

TEST_CASE_METHOD(ScriptedGuest, "a guest that floods with bytes that say nothing is lost") {
  // Before its welcome anything will do, and after it an empty packet.
  if (GENERATE(false, true)) {
    host().call("ping", {}, {});
    hear(1);
  }
  const std::string empty_packet = "SPLD" + std::string(20, '\0') + "SPLE";
  for (size_t size = 0; size < channel::Channel::kMostWaste + kMiB; size += empty_packet.size())
    stream.value().output() += empty_packet;
  CHECK_THAT(why_lost(), Contains("said nothing"));
}

TEST_CASE_METHOD(ScriptedGuest, "a guest that was lost is not connected to again") {
  host().call("ping", {}, {});
  hear(1);
  say(protocol::result_frame(99, Map{}));
  why_lost();
  host().reconnect();
  pass(loop, Millis(20));
  CHECK(dials == 1);
}

TEST_CASE("a guest that greets and hangs up does not set the pace of connections") {
  io::Loop loop = loop_or_skip();
  std::optional<io::Watch> guest;
  protocol::Link link(protocol::Link::Role::guest);
  const auto greet = [&] {
    std::string bytes(64 * kKiB, '\0');
    bytes.resize(std::max<ssize_t>(recv(guest.value().fd(), bytes.data(), bytes.size(), MSG_DONTWAIT), 0));
    if (!link.receive(bytes).greeted) return;
    link.take_wire(bytes = {});
    write_all(guest.value().fd(), bytes, "a socket");
    guest.reset();
  };
  const auto connect = [&] {
    auto ends = io::socket_pair();
    guest.emplace(loop, std::move(ends.second), greet);
    return std::move(ends.first);
  };
  const channel::Agent agent(loop, {connect, [](const std::string& why) { FAIL(why); }});
  loop.run_until([&] { return agent.counters().connections == channel::Channel::kQuickRetries + 20; });
  const TimePoint start = Clock::now();
  pass(loop, Millis(500));
  const uint64_t most = channel::Channel::kQuickRetries + 40 + elapsed(start).count() / 25;
  CHECK(agent.counters().connections < most);
}

TEST_CASE("a connection that stays open and is never answered is opened again") {
  io::Loop loop = loop_or_skip();
  Fd lost;
  std::optional<io::Watch> guest;
  protocol::Link link(protocol::Link::Role::guest);
  std::string heard;
  const auto greet = [&] {
    std::string bytes(64 * kKiB, '\0');
    bytes.resize(std::max<ssize_t>(recv(guest.value().fd(), bytes.data(), bytes.size(), MSG_DONTWAIT), 0));
    heard += link.receive(bytes).bytes;
    link.take_wire(bytes = {});
    write_all(guest.value().fd(), bytes, "a socket");
  };
  const auto connect = [&] {
    auto ends = io::socket_pair();
    if (lost) {
      guest.emplace(loop, std::move(ends.second), greet);
    } else {
      lost = std::move(ends.second);
    }
    return std::move(ends.first);
  };
  channel::Agent agent(
      loop, {.connect = connect, .on_lost = [](const std::string& why) { FAIL(why); }, .may_go_unanswered = true});
  agent.call("ping", {}, {});
  pass(loop, 3 * channel::Channel::kFirstGreetingWait + Millis(500));  // long enough for a third, too
  CHECK_THAT(heard, Contains("ping"));
  CHECK(agent.counters().connections == 2);
}

TEST_CASE_METHOD(ScriptedGuest, "a guest's error cannot speak for the daemon or drive a terminal") {
  const auto [sent, passed] =
      GENERATE(std::pair{Code::not_found, Code::not_found}, std::pair{Code::sandbox_lost, Code::internal},
               std::pair{Code::shutting_down, Code::internal}, std::pair{Code::interrupted, Code::internal});
  Error error;
  host().call("stat", {}, {.on_done = [&](const auto& outcome) { error = outcome.error(); }});
  hear(1);
  say(protocol::error_frame(1, {sent, "\x1b[2J"}));
  loop.run_until([&] { return !error.message.empty(); });
  CHECK(error.code == passed);
  CHECK(error.message == "\\x1b[2J");
}

TEST_CASE_METHOD(ScriptedGuest, "a guest that talks nonsense is lost") {
  host().call("read_file", {}, {});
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
  for (size_t i = 0; i <= channel::Agent::kMaxTransfers; ++i)
    host().call("read_file", {}, {.on_done = [&](const auto& /*outcome*/) { ended = true; }});
  hear(channel::Agent::kMaxTransfers);
  say(protocol::result_frame(1, Map{}));
  loop.run_until([&] { return ended; });
  host().call("ping", {}, {});
  hear(channel::Agent::kMaxTransfers + 1);
  CHECK(heard.back()["op"].text() == "ping");
  host().abandon(1);
  hear(channel::Agent::kMaxTransfers + 2);
  CHECK(heard.back()["id"].number() == channel::Agent::kMaxTransfers + 1);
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

TEST_CASE_METHOD(ScriptedGuest, "a call whose output the daemon has no memory for fails and its guest lives on") {
#ifdef __SANITIZE_ADDRESS__
  skip("the sanitizers end a program whose allocation fails");
#endif
  const io::Task<protocol::Value> read = host().ask("read_file");
  hear(1);
  const std::string status = read_text("/proc/self/status");
  rlimit usual{};
  REQUIRE(getrlimit(RLIMIT_DATA, &usual) == 0);
  const rlimit tight{std::stoull(status.substr(status.find("VmData:") + 7)) * kKiB + kMiB, usual.rlim_max};
  REQUIRE(setrlimit(RLIMIT_DATA, &tight) == 0);
  say(in_lane(2, wire::kLaneSlot));
  loop.run_until([&] { return read.done() || !lost.empty(); });
  setrlimit(RLIMIT_DATA, &usual);
  REQUIRE(lost.empty());
  CHECK(read.take_result().error().code == Code::overloaded);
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
