// The daemon's part of preview URLs, with the test in the gateway's place.
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

TEST_CASE("a preview leads to one port while its token holds and wakes its sandbox") {
  Terminal rig(cat("proxy_uids = [", geteuid(), "]\ntemplates.default.warm = 1"));
  const auto offer = [&] { rig.client().call("serve_previews", {{"url", "https://*.example.test"}}); };
  const std::string id = rig.client().call("acquire", {{"detached", true}})["sandbox"].text();
  const auto add = [&](Map more = {}) {
    more.insert(more.end(), {{"sandbox", id}, {"port", uint64_t{8000}}});
    return rig.client().call("add_preview", more);
  };
  const auto open = [&](const Value& preview, const Value& token, std::string& got) {
    return rig.client().submit("connect_preview", {{"preview", preview["preview"]}, {"token", token}},
                               [&got](std::string_view, std::string_view data) { got += data; });
  };
  const auto visit = [&](const Value& preview, const Value& token) {
    std::string got;
    const auto request = open(preview, token, got);
    rig.client().submit("send", {{"request", request}, {"eof", true}});
    try {
      rig.client().wait(request);
    } catch (const Failure& failure) {
      return std::string(code_name(failure.error().code));
    }
    return got;
  };

  CHECK_THAT(refusal([&] { add(); }), Contains("start sandpool-gateway"));
  offer();
  const Value first = add();
  const Value second = add();
  CHECK(first["url"].text() ==
        cat("https://", first["preview"].text(), ".example.test/?sandpool_token=", first["token"].text()));
  CHECK(visit(first, first["token"]) == "not_found");
  rig.output_in(id, R"(python3 -Sc '
import os, socket
server = socket.create_server(("127.0.0.1", 8000))
if os.fork() == 0:
    while True:
        with server.accept()[0] as peer:
            try: peer.send(b"page"); peer.recv(1)
            except OSError: pass' >/dev/null 2>&1)");
  CHECK(visit(first, first["token"]) == "page");
  for (const Value& wrong : {Value(), Value(""), second["token"]}) CHECK(visit(first, wrong) == "permission_denied");
  offer();
  CHECK(visit(add({{"public", true}}), {}) == "page");
  const Value brief = add({{"ttl_ms", uint64_t{1}}});
  CHECK(eventually([&] { return visit(brief, brief["token"]) == "permission_denied"; }));

  for (const int signal : {SIGKILL, SIGTERM}) {
    rig.client().call("pause", {{"sandbox", id}});
    rig.restart(signal);
    CHECK(visit(first, first["token"]) == "page");
  }
  offer();
  const std::string copy = rig.client().fork(id).at(0);
  offer();
  CHECK(rig.bash(cat("for one in ", id, " ", copy, "; do sandpool preview $one | wc -l; done")) == "4\n1\n");

  std::string got;
  const auto lasting = open(first, first["token"], got);
  CHECK(eventually([&] { return rig.client().call("ping"), got == "page"; }));
  CHECK(rig.bash(cat("sandpool preview ", id, " '", first["url"].text(), "' --revoke")).empty());
  CHECK(error_of([&] { rig.client().wait(lasting); }).code == Code::permission_denied);
  CHECK(visit(second, second["token"]) == "page");
  for (const std::string& one : {id, copy}) rig.client().release(one);
  CHECK(visit(second, second["token"]) == "not_found");

  CHECK(rig.reload("templates.default.warm = 1").empty());
  CHECK_THAT(refusal(offer), Contains("proxy_uids"));
}

}  // namespace
}  // namespace sandpool::testing
