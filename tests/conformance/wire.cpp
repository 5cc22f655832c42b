// The socket's rules: bad frames, order and half-closing.
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

using namespace std::string_literals;

std::string framed(const std::string& body) {
  std::string frame(4, '\0');
  for (int i = 0; i < 4; ++i) frame[3 - i] = static_cast<char>(body.size() >> (8 * i));
  return frame + body;
}

TEST_CASE_METHOD(Rig, "an unreadable frame gets an error and disturbs nobody") {
  const auto bystander = start("echo up; cat", {{"stdin_open", true}});
  RawClient raw(daemon());
  for (const std::string& body :
       {""s, "\xc1"s, "\x90"s, "\x80"s, "\x81\xa2id\xa1x"s, "\x81\xa2id\xff"s, "\xdf\xff\xff\xff\xff"s,
        "\x81\xa1k" + std::string(kMiB, '\x91'), std::string(protocol::kMaxFrame + 1, 'x')}) {
    raw.write(framed(body));
    const Value reply = raw.receive();
    CHECK(reply["id"].is_nil());
    CHECK(code_of(reply) == "bad_request");
  }
  raw.send({{"id", UINT64_MAX}, {"op", "ping"}});
  CHECK(raw.reply_to(UINT64_MAX)["result"]["protocol"].number() == 1);
  client().call("send", {{"request", bystander}, {"eof", true}});
  CHECK(client().wait(bystander)["exit_code"].number() == 0);
}

TEST_CASE_METHOD(Rig, "a length that is merely claimed allocates nothing") {
  // Memory that is allocated and never touched is not resident, so this is the size of the address space.
  const auto mapped = [&] { return std::stoull(read_text(cat("/proc/", daemon().pid(), "/statm"))) * 4 * kKiB; };
  const uint64_t before = mapped();
  std::vector<RawClient> claimants;
  for (int i = 0; i < 100; ++i) claimants.emplace_back(daemon()).write("\x01\0\0\0\x81"s);
  RawClient huge(daemon());
  huge.write("\xff\xff\xff\xff");
  CHECK_THAT(huge.receive()["error"]["message"].text(), Contains("4294967295"));
  claimants[0].half_close();
  CHECK_THAT(claimants[0].receive()["error"]["message"].text(), Contains("middle of a frame"));
  CHECK(mapped() < before + 800 * kMiB);  // half of what they claim
  check_memory_below(40 * kMiB);
}

TEST_CASE_METHOD(Rig, "a bad request is refused with a stable code") {
  const auto refused = [&](const char* op, const Map& arguments = {}) {
    return refusal([&] { client().call(op, arguments); });
  };
  CHECK(refused("aquire") == "bad_request: unknown op 'aquire'; did you mean 'acquire'?");
  CHECK_THAT(refused("ping", {{"colour", 1}}), Contains("bad_request: unknown field 'colour'"));
  CHECK_THAT(refused("acquire", {{"ttl_ms", "1h"}}), Contains("bad_request: field 'ttl_ms'"));
  CHECK_THAT(refused("acquire", {{"env", Map{{"A=B", ""}}}}), Contains("bad_request"));
  CHECK_THAT(refused("acquire", {{"template", "defualt"}}), Contains("not_found") && Contains("'default'"));
  CHECK_THAT(refused("acquire", {{"tenant", "a"}}), Contains("permission_denied"));
  CHECK_THAT(refused("run", {{"argv", Array{}}}), Contains("bad_request"));
  CHECK_THAT(refused("exec", shell("true", {{"sandbox", "sb-0"}})), Contains("not_found"));
  CHECK_THAT(refused("release", {{"sandbox", "../.."}}), Contains("not_found"));
  CHECK_THAT(refused("cancel", {{"request", 999}}), Contains("not_found"));
  CHECK_THAT(refused("ping", {{"after", 999}}), Contains("not_found"));
  CHECK(daemon().count("hits") + daemon().count("misses") == 0);
}

TEST_CASE_METHOD(Rig, "pipelined requests overtake each other unless told to wait") {
  const auto slow = submit("exec", shell("cat > order", {{"stdin_open", true}}));
  const auto next = submit("read_file", {{"path", "order"}, {"after", slow}});
  const auto broken = submit("stat", {{"path", "nope"}, {"after", next}});
  auto last = submit("exec", shell("touch ran", {{"after", broken}}));
  const auto skipped = last;
  for (int i = 0; i < 3000; ++i) last = client().submit("ping", {{"after", last}});
  client().call("ping");
  CHECK_FALSE(client().done(next));
  client().call("send", {{"request", slow}, {"data", "first"}, {"eof", true}});
  CHECK(client().wait(next)["data"].text() == "first");
  CHECK(error_of([&] { client().wait(last); }).code == Code::dependency_failed);
  CHECK(error_of([&] { client().wait(skipped); }).may_have_started == false);
  CHECK(output("ls", {{"after", slow}}) == "order\n");
}

TEST_CASE_METHOD(Rig, "a half-closed connection still gets its replies") {
  RawClient raw(daemon());
  raw.send(shell("sleep 0.3; cat", {{"id", 1}, {"op", "run"}, {"stdin", "all"}, {"stdin_open", true}}));
  raw.send({{"id", 1}, {"op", "ping"}});
  raw.half_close();
  const Value twin = raw.receive();
  CHECK(twin["id"].is_nil());
  CHECK_THAT(twin["error"]["message"].text(), Contains("still open"));
  CHECK(raw.receive()["result"]["stdout"].text() == "all");
  CHECK(raw.receive().is_nil());
}

TEST_CASE_METHOD(Rig, "a refused send never leaves a gap in a file") {
  client().write_file(box(), "keep", "old");
  const auto encoded = [](const Map& frame) {
    std::string bytes;
    protocol::append_frame(bytes, frame);
    return bytes;
  };
  for (const std::string& middle :
       {encoded({{"id", 3}, {"op", "send"}, {"request", 1}, {"data", 7}}),
        encoded({{"id", 1}, {"op", "send"}, {"request", 1}, {"data", "b"}}),
        encoded({{"id", 3}, {"op", "send"}, {"data", "b"}}),
        encoded({{"id", 3}, {"op", "send"}, {"request", 1}, {"data", "b"}, {"after", 9}}), framed("\xc1")}) {
    RawClient raw(daemon());
    raw.send({{"id", 9}, {"op", "stat"}, {"sandbox", box()}, {"path", "nope"}});
    raw.send({{"id", 1}, {"op", "write_file"}, {"sandbox", box()}, {"path", "keep"}, {"stream", true}, {"data", "a"}});
    raw.write(middle);
    raw.send({{"id", 4}, {"op", "send"}, {"request", 1}, {"data", "c"}, {"eof", true}});
    raw.half_close();
    std::map<uint64_t, std::string> codes;
    for (Value reply = raw.receive(); !reply.is_nil(); reply = raw.receive()) {
      if (!reply["id"].is_nil()) codes[reply["id"].number()] = code_of(reply);
    }
    CHECK(codes[1] == "dependency_failed");
    CHECK(codes[4] == "not_found");
    CHECK(output("cat keep") == "old");
  }
}

TEST_CASE_METHOD(Rig, "a send that waits keeps its place even after a half-close") {
  RawClient raw(daemon());
  raw.send(shell("cat", {{"id", 1}, {"op", "exec"}, {"sandbox", box()}, {"stdin_open", true}}));
  raw.send(shell("sleep 0.3", {{"id", 2}, {"op", "exec"}, {"sandbox", box()}}));
  raw.send({{"id", 3}, {"op", "send"}, {"request", 1}, {"data", "first "}, {"after", 2}});
  raw.send({{"id", 4}, {"op", "send"}, {"request", 1}, {"data", "second"}});
  raw.half_close();
  CHECK(raw.reply_to(1)["result"]["stdout"].text() == "first second");
}

}  // namespace
}  // namespace sandpool::testing
