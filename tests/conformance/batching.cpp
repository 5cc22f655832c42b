// The lane, the gathering of small frames, and the setting that turns both off.
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

/// Pipelines `data` as sends of uneven sizes, and then its end.
void send_unevenly(Client& client, Client::RequestId id, std::string_view data, Dice& dice) {
  while (!data.empty()) {
    const std::string_view part = data.substr(0, 1 + dice.below(size_t{16} << dice.below(19)));
    client.submit("send", {{"request", id}, {"data", Bytes{std::string(part)}}});
    data.remove_prefix(part.size());
  }
  client.submit("send", {{"request", id}, {"eof", true}});
}

TEST_CASE("bulk bytes arrive whole with batching on and off") {
  const bool batching = GENERATE(true, false);
  Rig rig(cat("batching = ", batching ? "true" : "false", "\ntemplates.default.warm = 0"));
  Dice dice(7);
  const std::string data = dice.bytes(9 * kMiB + 12'345);
  std::string echoed;
  const auto file = rig.submit("write_file", {{"path", "file"}, {"stream", true}});
  const auto pipe = rig.submit("exec", shell("cat", {{"stdin_open", true}, {"stream", true}}),
                               [&](auto /*event*/, auto bytes) { echoed += bytes; });
  send_unevenly(rig.client(), file, data, dice);
  send_unevenly(rig.client(), pipe, data, dice);
  CHECK(rig.client().wait(file)["size"].number() == data.size());
  CHECK(rig.client().wait(pipe)["exit_code"].number() == 0);
  CHECK((echoed == data));
  for (const size_t offset : {0, 1, 4096, 5'000'000}) {
    const size_t length = data.size() - dice.below(4 * kMiB);
    CHECK((rig.call("read_file", {{"path", "file"}, {"offset", offset}, {"length", length}})["data"].text() ==
           data.substr(offset, length)));
  }
  rig.client().write_file(rig.box(), "/dev/shm/in memory", data);
  CHECK((rig.client().read_file(rig.box(), "/dev/shm/in memory") == data));
  CHECK((rig.daemon().count("lane_bytes") > 3 * data.size()) == batching);
  CHECK((rig.daemon().count("lane_bytes") == 0) == !batching);
  CHECK((rig.daemon().count("frames") > rig.daemon().count("writes")) == batching);
}

TEST_CASE_METHOD(Rig, "a stream that is stuck in the lane holds up no other and frees it when cancelled") {
  const std::string data = Dice(8).bytes(12 * kMiB);
  client().write_file(box(), "file", data);
  const auto deaf = start("echo up; sleep 500", {{"stdin", Bytes{data}}});
  bool began = false;
  const auto unread = submit("read_file", {{"path", "file"}, {"stream", true}, {"window", 1}},
                             [&](auto /*event*/, auto /*data*/) { began = true; });
  client().wait_until([&] { return began; });

  const std::string other = data.substr(1, kMiB);
  client().write_file(box(), "other", other);
  CHECK((client().read_file(box(), "other") == other));

  for (const auto id : {deaf, unread}) {
    client().call("cancel", {{"request", id}});
    CHECK(error_of([&] { client().wait(id); }).code == Code::cancelled);
  }
  output("true");
  const uint64_t before = daemon().count("lane_bytes");
  client().write_file(box(), "other", other);
  CHECK((client().read_file(box(), "other") == other));
  CHECK(daemon().count("lane_bytes") - before == 2 * other.size());
}

TEST_CASE_METHOD(Rig, "bulk input that is not all read ends nothing else") {
  const Map input{{"stdin", Bytes{std::string(10 * kMiB, 'x')}}};
  CHECK(output("head -c 300000 | wc -c", input) == "300000\n");
  CHECK(output("exec <&-; sleep 0.2; echo closed", input) == "closed\n");
  CHECK(output("wc -c", input) == cat(10 * kMiB, "\n"));
  const std::string figure =
      has_own_kernel() ? "/RssAnon/ {print $2}' /proc/1/status" : "/AnonPages/ {print $2}' /proc/meminfo";
  CHECK(eventually([&] { return std::stoull(output("awk '" + figure)) < (has_own_kernel() ? 3 : 6) * kKiB; }));
}

TEST_CASE_METHOD(Rig, "a chatty command's lines are all delivered while it still runs") {
  std::string expected;
  for (int i = 0; i < 5000; ++i) expected += cat(i, "\n");
  std::string lines;
  const auto id =
      submit("exec",
             shell("i=0; while [ $i -lt 5000 ]; do echo $i; i=$((i+1)); done; head -c 9000000 /dev/zero; cat",
                   {{"stream", true}, {"stdin_open", true}}),
             [&](auto /*event*/, auto data) { lines += data; });
  expected.append(9'000'000, '\0');
  client().wait_until([&] { return lines.size() >= expected.size(); });
  CHECK((lines == expected));
  client().call("send", {{"request", id}, {"data", "more"}, {"eof", true}});
  client().wait(id);
  CHECK(lines.ends_with("more"));
}

}  // namespace
}  // namespace sandpool::testing
