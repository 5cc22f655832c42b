// What a rule for a name lets through, and how fast.
#include "tests/conformance/online.h"

namespace sandpool::testing {
namespace {

TEST_CASE_METHOD(Online, "a rule for a name opens no other site on its addresses") {
  const Value taken = client().call("acquire", {{"network", Array{"site.test"}}});
  CHECK(taken["warm"].flag());
  const Map in_it{{"sandbox", taken["sandbox"]}};
  const Value result = client().call("exec", shell(R"sh(
    curl -s site.test:8000/first --next -s -H 'Host: shared.test' site.test:8000/second
    curl -s 11.0.0.2:8000/third
    curl -sk https://site.test/tls
    curl -skv https://site.test/again 2>&1 | grep -o 'issuer.*'
    curl -sk --resolve shared.test:443:11.0.0.2 https://shared.test/; echo $?
    curl -sk https://11.0.0.2/; echo $?)sh",
                                                   in_it));
  CHECK(result["stdout"].text() ==
        "GET site.test:8000/first -\n"
        "sandpool: the sandbox may not reach shared.test:8000: its rules do not allow it\n"
        "sandpool: the sandbox may not reach 11.0.0.2:8000: its rules do not allow it\n"
        "GET site.test/tls -\nissuer: CN=sites\n35\n35\n");
  CHECK(result["network_refused"] ==
        Value(Array{"shared.test:8000", "11.0.0.2:8000", "shared.test:443",
                    "11.0.0.2:443 (its TLS hello names no server, which needs a rule for the address)"}));
  CHECK(take_seen() == "GET site.test:8000/first -\nGET site.test/tls -\nGET site.test/again -\n");

  const Value others = client().call("exec", shell(R"sh(python3 -Sc "
import socket
s = socket.create_connection(('site.test', 22), 30)
print(s.recv(99).strip().decode())
for word in b'ping', b'\0\1':
    s.send(word); print(s.recv(99) == word)
s.send(b'reset')
try: s.recv(9)
except ConnectionResetError: print('reset')
for port, datagram in (7, b'plain'), (7, b'\xc0\0\0\0\1' + bytes(1200)), (443, b'plain'):
    with socket.socket(type=socket.SOCK_DGRAM) as s:
        s.settimeout(30); s.connect(('site.test', port)); s.send(datagram)
        try: print(s.recv(9).decode())
        except ConnectionRefusedError: print('refused')")sh",
                                                   in_it));
  INFO(others["stderr"].text());
  CHECK(others["stdout"].text() == "SSH-2.0-server\nTrue\nTrue\nreset\nplain\nrefused\nrefused\n");
  CHECK(others["network_refused"] == Value(Array{"site.test:7", "site.test:443"}));

  for (const char* rule : {"11.0.0.2", "public"}) {
    CHECK(output_in(with({rule}), "curl -sk -H 'Host: shared.test' 11.0.0.2:8000 https://11.0.0.2/") ==
          "GET shared.test/ -\nGET shared.test/ -\n");
  }
}

TEST_CASE_METHOD(Online, "a ceiling of names holds a public sandbox to those names") {
  const std::string id = with({"public"});
  const std::string fetch = "curl -s -H 'Host: shared.test' site.test:8000";
  CHECK(output_in(id, fetch) == "GET shared.test/ -\n");
  CHECK(reload("network.ceiling = ['site.test']\ntemplates.default.warm = 1").empty());
  CHECK_THAT(output_in(id, fetch), Contains("may not reach shared.test:8000"));
  CHECK(output_in(id, "curl -s site.test:8000") == "GET site.test:8000/ -\n");
}

TEST_CASE_METHOD(Online, "when the proxy dies its connections end and the next one checks too") {
  call("set_network", {{"network", Array{"site.test"}}});
  const std::string id = box();
  const auto talk = start(
      "exec bash -c 'exec 3<>/dev/tcp/site.test/22; head -1 <&3; until [ -e /go ]; do sleep 0.1; done; "
      "echo more >&3; grep -q more <&3'");
  CHECK(kill_helpers("sandpool-proxy") == 1);
  CHECK(eventually([&] { return daemon().log().find("sandpool-proxy has ended") != std::string::npos; }));
  CHECK(eventually([&] { return dial(id, "site.test/80") == "ok "; }));
  output_in(id, "touch /go");
  CHECK(client().wait(talk)["exit_code"].number() != 0);
  CHECK_THAT(output_in(id, "curl -s -H 'Host: shared.test' site.test:8000"), Contains("may not reach"));
}

TEST_CASE_METHOD(Online, "rules narrow a host to methods and paths") {
  const std::string id = with({"GET site.test/acme/app", "post site.test:443/acme/app/fetch"});
  CHECK(output_in(id, R"sh(try() { curl -s --path-as-is -o /dev/null -w '%{http_code} ' "$@"; }
    try https://site.test/acme/app/refs?a=b; try -d x https://site.test/acme/app/fetch; try site.test:8000/acme/app
    try -d x https://site.test/acme/app/push; try https://site.test/acme/apple; try https://site.test/acme/app/../x
    try https://site.test/acme/app/%2e%2e/x; try -H 'Host: shared.test' https://site.test/acme/app)sh") ==
        "200 200 200 403 403 403 403 421 ");
  CHECK(take_seen() ==
        "GET site.test/acme/app/refs?a=b -\nPOST site.test/acme/app/fetch -\nGET site.test:8000/acme/app -\n");
  CHECK(
      client().call("exec", shell("curl -d x https://site.test/acme/app/push", {{"sandbox", id}}))["network_refused"] ==
      Value(Array{"POST site.test:443/acme/app/push"}));
}

TEST_CASE_METHOD(Online, "connections that a program has closed leave nothing in the helpers") {
  const std::string id = with({"site.test", "11.0.0.3"});
  const auto descriptors = [&] {
    size_t count = 0;
    for (const char* name : {"sandpool-net", "sandpool-proxy"}) {
      for (const pid_t pid : helpers(name)) count += names_in(cat("/proc/", pid, "/fd")).size();
    }
    return count;
  };
  REQUIRE(eventually([&] { return helpers("sandpool-net").size() + helpers("sandpool-proxy").size() == 2; }));
  CHECK(dial(id, "site.test/1") == "refused ");
  const size_t before = descriptors();
  output_in(id, "for i in 1 2 3; do curl -fsS site.test:8000 11.0.0.3:8000; done");
  CHECK(eventually([&] { return descriptors() <= before; }));
}

TEST_CASE("a sandbox's bandwidth is limited and its bytes are counted") {
  Online rig("network.bandwidth = '8MiB'");
  const auto acquire = [&](uint64_t bandwidth) {
    return rig.client().call("acquire", {{"network", Array{"11.0.0.2"}}, {"bandwidth", bandwidth}})["sandbox"].text();
  };
  CHECK_THAT(refusal([&] { acquire(9 * kMiB); }), Contains("permission_denied") && Contains("network.bandwidth"));
  CHECK_THAT(refusal([&] { acquire(0); }), Contains("bad_request") && Contains("64 KiB"));
  const std::string id = acquire(256 * kKiB);
  write_text(rig.site / "file", Dice(1).bytes(kMiB));
  // Only a lower bound, which no slow machine can miss.
  for (const char* script : {"curl -fsS 11.0.0.2/file -o file", "curl -fsS -H Expect: --data-binary @file 11.0.0.2"}) {
    const TimePoint began = Clock::now();
    rig.output_in(id, script);
    CHECK(elapsed(began) > Millis(3500));
  }
  for (const Value& counts : {rig.listing(id), rig.client().call("stats")}) {
    for (const char* field : {"network_sent_bytes", "network_received_bytes"}) {
      CHECK(counts[field].number() > kMiB);
      CHECK(counts[field].number() < 3 * kMiB / 2);
    }
  }
  CHECK(rig.listing(rig.box())["network_sent_bytes"].number() == 0);
}

}  // namespace
}  // namespace sandpool::testing
