// Background processes.
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

Value spawn(Rig& rig, const std::string& script, Map more = {}) {
  return rig.call("spawn", shell(script, std::move(more)))["process"];
}

TEST_CASE_METHOD(Rig, "a background process is listed and fed and attached to") {
  const Value process = spawn(*this, "echo first; cat; exit 4");
  const Value listed = call("processes")["processes"].items().at(0);
  CHECK((listed["process"] == process));
  CHECK(listed["running"].flag());
  CHECK(listed["argv"].items().at(0).text() == "sh");

  std::string seen;
  const auto attach = submit("attach", {{"process", process}}, [&](auto /*event*/, auto data) { seen += data; });
  std::string expected = "first\n";
  Dice dice(2);
  std::vector<Client::RequestId> inputs;
  for (const size_t size : {10'000, 0, 1'000'000, 1, 70'000}) {
    const std::string data = dice.bytes(size);
    expected += data;
    inputs.push_back(submit("input", {{"process", process}, {"data", Bytes{data}}}));
  }
  CHECK(call("input", {{"process", process}, {"data", "last\n"}, {"eof", true}})["size"].number() == 5);
  for (const auto id : inputs) client().wait(id);
  CHECK(client().wait(attach)["exit_code"].number() == 4);
  CHECK((seen == expected + "last\n"));
  CHECK(call("processes")["processes"].items().at(0)["exit_code"].number() == 4);
  CHECK(error_of([&] { call("input", {{"process", process}, {"data", "late"}}); }).code == Code::conflict);
}

TEST_CASE_METHOD(Rig, "a background process is signalled and waited for") {
  const Value process = spawn(*this, "echo out; echo err >&2; touch ready; sleep 500");
  output("until [ -e ready ]; do sleep 0.05; done");
  CHECK(error_of([&] { call("wait", {{"process", process}, {"timeout_ms", 10}}); }).code == Code::timeout);
  CHECK(error_of([&] { call("signal", {{"process", process}, {"signal", 99}}); }).code == Code::bad_request);
  call("signal", {{"process", process}});
  for (int again = 0; again < 2; ++again) {
    const auto result = protocol::from_result<ExecResult>(call("wait", {{"process", process}}));
    CHECK(result.signal == 15);
    CHECK(result.out.data + result.err.data == "out\nerr\n");
  }
  CHECK(error_of([&] { call("wait", {{"process", "p-99"}}); }).code == Code::not_found);
  CHECK(call("wait", {{"process", spawn(*this, "sleep 500", {{"timeout_ms", 100}})}})["timed_out"].flag());
}

TEST_CASE_METHOD(Rig, "a background process that nobody reads keeps its latest output") {
  const auto result = protocol::from_result<ExecResult>(call("wait", {{"process", spawn(*this, "seq 500000")}}));
  CHECK(result.truncated);
  CHECK(result.out.data.ends_with("\n499999\n500000\n"));
  CHECK(result.out.data.size() > 128 * kKiB);
  CHECK(result.out.data.size() <= 256 * kKiB);
}

TEST_CASE_METHOD(Rig, "a lossless process keeps all its output for its first reader") {
  const Value process = spawn(*this, "seq 500000", {{"lossless", true}});
  const Value shown = call("terminal", shell("seq 100000", {{"lossless", true}}));
  CHECK(shown["terminal"].flag());
  output("until [ \"$(pgrep -cxr S seq)\" = 2 ]; do sleep 0.1; done; sleep 0.5");
  std::string seen;
  CHECK_FALSE(
      client()
          .wait(submit("attach", {{"process", process}}, [&](auto /*event*/, auto data) { seen += data; }))["truncated"]
          .flag());
  CHECK(seen.starts_with("1\n2\n"));
  CHECK(seen.size() == 3'388'895);
  CHECK(call("wait", {{"process", shown["process"]}})["stdout"].text().ends_with("100000\r\n"));
}

TEST_CASE_METHOD(Rig, "a background process outlives its reader and attaching never shortens a life") {
  const Value process = spawn(*this, "echo up; cat");
  {
    RawClient reader(daemon());
    reader.send({{"id", 1}, {"op", "attach"}, {"sandbox", box()}, {"process", process}});
    CHECK(reader.receive()["data"].text() == "up\n");
  }
  CHECK(client().call("list")["sandboxes"].items().at(0)["ttl_ms"].number() > 50 * 60'000);
  call("input", {{"process", process}, {"data", "more"}, {"eof", true}});
  CHECK(call("wait", {{"process", process}})["stdout"].text() == "up\nmore");
}

TEST_CASE_METHOD(Rig, "background processes are limited and ended ones make room") {
  const Value first = spawn(*this, "exec cat");
  for (int i = 1; i < 64; ++i) call("spawn", {{"argv", Array{"cat"}}});
  CHECK(error_of([&] { spawn(*this, "true"); }).code == Code::overloaded);
  call("input", {{"process", first}, {"eof", true}});
  call("wait", {{"process", first}});
  spawn(*this, "true");
  CHECK(call("processes")["processes"].items().size() == 64);
}

}  // namespace
}  // namespace sandpool::testing
