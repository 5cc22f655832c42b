// Flow control, and what one connection may make the daemon hold.
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

/// Waits for as long as the daemon takes in more. In a fixed time, a slow guest could not send enough to matter.
void await_standstill(Rig& rig) {
  uint64_t before = 0;
  do {
    before = rig.daemon().peak_memory();
    rig.output("sleep 1");
  } while (rig.daemon().peak_memory() > before + 256 * kKiB);
}

TEST_CASE_METHOD(Rig, "a reader that stalls holds up only its own stream") {
  constexpr size_t kSize = 100 * kMiB;
  RawClient stalled(daemon());
  stalled.send(shell(cat("touch began; head -c ", kSize, " /dev/zero; touch ended"),
                     {{"id", 1}, {"op", "exec"}, {"sandbox", box()}, {"stream", true}}));
  output("until [ -e began ]; do sleep 0.05; done");
  await_standstill(*this);
  CHECK(output("ls") == "began\n");
  size_t received = 0;
  for (Value frame = stalled.receive(); !frame["event"].is_nil(); frame = stalled.receive())
    received += frame["data"].text().size();
  CHECK(received == kSize);
  check_memory_below(40 * kMiB);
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

TEST_CASE_METHOD(Rig, "more requests than may be open are all answered") {
  std::vector<Client::RequestId> ids(6000);
  for (auto& id : ids) id = submit("processes");
  size_t answered = 0;
  for (const auto id : ids) answered += client().wait(id)["processes"].items().empty() ? 1 : 0;
  CHECK(answered == ids.size());
}

TEST_CASE_METHOD(Rig, "floods do not starve a later request of their connection") {
  RawClient slow(daemon());
  for (int id = 1; id <= 8; ++id)
    slow.send(shell("yes", {{"id", id}, {"op", "exec"}, {"sandbox", box()}, {"stream", true}}));
  output("sleep 1");
  slow.send(shell("echo late; touch ran", {{"id", 9}, {"op", "exec"}, {"sandbox", box()}}));
  output("until [ -e ran ]; do sleep 0.05; done");
  size_t flooded = 0;
  Value frame = slow.receive();
  for (; frame["id"].number() != 9 && flooded < 64 * kMiB; frame = slow.receive())
    flooded += frame["data"].text().size();
  CHECK(frame["result"]["stdout"].text() == "late\n");
}

TEST_CASE_METHOD(Rig, "reads that nobody collects wait in the guest") {
  output("head -c 200000 /dev/zero > file");
  RawClient stalled(daemon());
  for (int id = 0; id < 600; ++id)
    stalled.send({{"id", id}, {"op", "read_file"}, {"sandbox", box()}, {"path", "file"}, {"stream", true}});
  await_standstill(*this);
  size_t whole = 0;
  for (int id = 0; id < 600; ++id) whole += stalled.reply_to(id)["result"]["size"].number() == 200'000 ? 1 : 0;
  CHECK(whole == 600);
  check_memory_below(70 * kMiB);
}

TEST_CASE_METHOD(Rig, "a full connection can still end what fills it") {
  const auto blocker = start("echo up; cat", {{"stdin_open", true}});
  std::vector<Client::RequestId> waiting(4095);
  for (auto& id : waiting) id = client().submit("ping", {{"after", blocker}});
  CHECK_THAT(refusal([&] { sh("true"); }), Contains("overloaded") && Contains("none is ending"));
  client().call("send", {{"request", blocker}, {"eof", true}});
  CHECK(client().wait(waiting.back())["protocol"].number() == 1);
  CHECK(output("echo again") == "again\n");
}

}  // namespace
}  // namespace sandpool::testing
