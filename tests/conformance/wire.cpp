// The socket's rules: bad frames, order, half-closing and flow control.
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

using namespace std::string_literals;

std::string framed(const std::string& body) {
  std::string frame(4, '\0');
  for (int i = 0; i < 4; ++i) frame[3 - i] = static_cast<char>(body.size() >> (8 * i));
  return frame + body;
}

std::string code_of(const Value& reply) { return reply["error"].is_nil() ? "ok" : reply["error"]["code"].text(); }

/// Freed memory is held back by the address sanitizer, so a bound on it says nothing there.
void check_memory_below(Rig& rig, uint64_t limit) {
#ifdef __SANITIZE_ADDRESS__
  WARN("memory is not measured under the sanitizers: " << rig.peak_memory() << " against " << limit);
#else
  CHECK(rig.peak_memory() < limit);
#endif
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
  std::vector<RawClient> claimants;
  for (int i = 0; i < 100; ++i) claimants.emplace_back(daemon()).write("\x01\0\0\0\x81"s);
  RawClient huge(daemon());
  huge.write("\xff\xff\xff\xff");
  CHECK_THAT(huge.receive()["error"]["message"].text(), Contains("4294967295"));
  claimants[0].half_close();
  CHECK_THAT(claimants[0].receive()["error"]["message"].text(), Contains("middle of a frame"));
  check_memory_below(*this, 40 * kMiB);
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
  CHECK_THAT(refused("checkpoint"), Contains("unsupported"));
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

TEST_CASE_METHOD(Rig, "more requests than may be open are all answered") {
  std::vector<Client::RequestId> ids(6000);
  for (auto& id : ids) id = submit("processes");
  size_t answered = 0;
  for (const auto id : ids) answered += client().wait(id)["processes"].items().empty() ? 1 : 0;
  CHECK(answered == ids.size());
}

TEST_CASE_METHOD(Rig, "a half-closed connection still gets its replies") {
  RawClient raw(daemon());
  raw.send(shell("sleep 0.3; cat", {{"id", 1}, {"op", "run"}, {"stdin", "all"}, {"stdin_open", true}}));
  raw.send({{"id", 1}, {"op", "ping"}});
  raw.half_close();
  CHECK_THAT(raw.receive()["error"]["message"].text(), Contains("still open"));
  CHECK(raw.receive()["result"]["stdout"].text() == "all");
  CHECK(raw.receive().is_nil());
}

TEST_CASE_METHOD(Rig, "a reader that stalls holds up only its own stream") {
  constexpr size_t kSize = 100 * kMiB;
  RawClient stalled(daemon());
  stalled.send(shell(cat("touch began; head -c ", kSize, " /dev/zero; touch ended"),
                     {{"id", 1}, {"op", "exec"}, {"sandbox", box()}, {"stream", true}}));
  CHECK(output("until [ -e began ]; do sleep 0.05; done; sleep 2; ls") == "began\n");
  size_t received = 0;
  for (Value frame = stalled.receive(); !frame["event"].is_nil(); frame = stalled.receive())
    received += frame["data"].text().size();
  CHECK(received == kSize);
  check_memory_below(*this, 40 * kMiB);
}

TEST_CASE_METHOD(Rig, "a window limits one stream on a shared connection") {
  size_t received = 0;
  const auto id = submit("exec", shell("head -c 3000000 /dev/zero", {{"stream", true}, {"window", 1000}}),
                         [&](auto /*event*/, auto data) { received += data.size(); });
  client().wait_until([&] { return received > 0; });
  CHECK(output("sleep 0.3; echo other") == "other\n");
  CHECK(received == 1000);
  client().call("credit", {{"request", id}, {"bytes", 3'000'000 - 1000}});
  CHECK(client().wait(id)["exit_code"].number() == 0);
  CHECK(received == 3'000'000);

  const auto stuck = start("yes", {{"window", 1}});
  client().call("cancel", {{"request", stuck}});
  CHECK(error_of([&] { client().wait(stuck); }).code == Code::cancelled);
}

}  // namespace
}  // namespace sandpool::testing
