// Sandboxes that have a network.
#include <netinet/in.h>

#include <thread>

#include "tests/conformance/online.h"

namespace sandpool::testing {
namespace {

Fd listen_on(const char* address, uint16_t port) {
  const sockaddr_storage place = Address::parse(address).value().with_port(port);
  Fd listener(socket(place.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  REQUIRE(bind(listener.get(), reinterpret_cast<const sockaddr*>(&place), sizeof place) == 0);
  REQUIRE(listen(listener.get(), 8) == 0);
  return listener;
}

TEST_CASE_METHOD(Online, "a sandbox reaches what its network rules allow and nothing else") {
  CHECK(dial(box(), "site.test/80 11.0.0.2/80 2a00::2/80") == "unknown unreachable unreachable ");
  REQUIRE(daemon().settle(1));
  const Value named = client().call("acquire", {{"network", Array{"site.test:80", "six.test", "inner.test"}}});
  CHECK(named["warm"].flag());
  const std::string id = named["sandbox"].text();
  CHECK(dial(id, "11.0.0.2/80 site.test/80 11.0.0.2/80 site.test/8080 six.test/8080") == "refused ok ok refused ok ");
  CHECK(dial(id, "other.test/80 11.0.0.3/80 2a00::3/80 inner.test/80") == "unknown refused refused unknown ");
  CHECK(bash(cat("sandpool exec -n ", id, " -- curl -s site.test:81")) ==
        "sandpool: the sandbox was not allowed to reach site.test:81; see --network\n");
  CHECK(listing(id)["network"].items().size() == 3);
  CHECK(eventually([&] { return daemon().log().find("inner.test") != std::string::npos; }));
  CHECK_THAT(daemon().log(), Contains("network refused") && Contains("site.test:8080") && Contains("other.test"));

  CHECK(dial(with({"*.wild.test", "11.0.0.3:8000-9000"}), "a.wild.test/80 site.test/80 11.0.0.3/8080 11.0.0.3/80") ==
        "ok unknown ok refused ");
  CHECK(dial(with({"public"}), "other.test/80 2a00::2/80 missing.test/80 host.test/80 site.test/81") ==
        "ok ok unknown unknown refused ");
  const Fd own = listen_on("::", 80);
  CHECK(dial(with({"public", "11.0.0.1"}), "11.0.0.1/80 2a00::1/80 2a01::5/80") == "refused refused refused ");
  CHECK_THAT(refusal([&] { with({"10.0.0.0/8"}); }), Contains("permission_denied") && Contains("network.open"));
  CHECK_THAT(refusal([&] { with({"http://site.test"}); }), Contains("bad_request"));

  const auto change = [&](const Array& rules) { client().call("set_network", {{"sandbox", id}, {"network", rules}}); };
  client().call("pause", {{"sandbox", id}});
  change({"other.test"});
  CHECK_THAT(refusal([&] { change({"10.0.0.2"}); }), Contains("permission_denied"));
  CHECK(dial(id, "11.0.0.2/80 site.test/80 other.test/80") == "refused unknown ok ");
  change({});
  CHECK(dial(id, "11.0.0.3/80") == "unreachable ");
}

TEST_CASE("the operator opens the host to a network and a reload lowers the ceiling") {
  const std::string rest = "\nnetwork.open = ['127.0.0.1:8000']\ntemplates.default.warm = 1";
  Online rig("network.open = ['127.0.0.1:8000']\ntemplates.default.network = ['site.test']");
  const Fd listener = listen_on("127.0.0.1", 8000);
  CHECK(rig.dial(rig.with({"127.0.0.1:8000"}), "192.0.0.1/8000 site.test/80") == "ok unknown ");
  CHECK(rig.dial(rig.with({}), "site.test/80") == "unknown ");
  CHECK(rig.dial(rig.box(), "site.test/80") == "ok ");

  rig.daemon().configure("network.ceiling = ['other.test']" + rest);
  kill(rig.daemon().pid(), SIGHUP);
  REQUIRE(eventually([&] { return rig.client().call("stats")["reloads"].number() == 1; }));
  CHECK(rig.dial(rig.box(), "site.test/80 11.0.0.2/80") == "unknown refused ");
  CHECK_THAT(refusal([&] { rig.with({"public"}); }), Contains("only other.test"));
}

TEST_CASE_METHOD(Online, "the network carries long transfers and datagrams and outlives its helper") {
  const std::string id = with({"site.test"});
  write_text(site / "large", Dice(1).bytes(12 * kMiB));
  const std::string sum = io::run_tool({{"/usr/bin/md5sum", "large"}, {}, site.path()}).substr(0, 32);
  CHECK(output_in(id, "curl -fsS site.test/large -o large && curl -fsS -H Expect: --data-binary @large site.test") ==
        sum);
  CHECK(output_in(id, "curl -fsS -Z --parallel-immediate 'site.test/?[1-40]' | uniq -c") == "     40 hello\n");
  CHECK(output_in(id, R"sh(python3 -Sc "
import socket
for to in ('site.test', 7), ('site.test', 9), ('11.0.0.3', 7), ('2a00::2', 7):
    with socket.socket(socket.AF_INET6 if ':' in to[0] else socket.AF_INET, socket.SOCK_DGRAM) as s:
        s.settimeout(20); s.connect(to); s.send(b'back')
        try: print(s.recv(9).decode())
        except TimeoutError: print('late')
        except OSError: print('refused')")sh") == "back\nrefused\nrefused\nrefused\n");

  CHECK(kill_helpers("sandpool-net") == 1);
  CHECK(eventually([&] { return dial(id, "site.test/80") == "ok "; }));
  CHECK_THAT(daemon().log(), Contains("network is down"));
}

TEST_CASE_METHOD(Online, "a guest's connections and its rules last through a crash") {
  const std::string id = with({"site.test:80"});
  const Map client_program{{"sandbox", id}, {"argv", Array{"python3", "-Suc", R"(
import socket
s = socket.create_connection(("site.test", 80))
s.sendall(b"POST / HTTP/1.0\r\nHost: site.test\r\nContent-Length: 2\r\n\r\na")
open("/tmp/connected", "w")
input()
s.sendall(b"b")
print(s.makefile().read().split()[-1]))"}}};
  const Value process = client().call("spawn", client_program)["process"];
  output_in(id, "until [ -e /tmp/connected ]; do sleep 0.05; done");
  for (int crash = 0; crash < 2; ++crash) {
    restart(SIGKILL);
    client().call("reclaim", {{"sandbox", id}});
    CHECK(dial(id, "11.0.0.2/80 11.0.0.3/80") == "ok refused ");  // the first by the name that it has looked up
  }
  client().call("input", {{"sandbox", id}, {"process", process}, {"data", "\n"}});
  CHECK(client().call("wait", {{"sandbox", id}, {"process", process}, {"timeout_ms", 60'000}})["stdout"].text() ==
        "187ef4436122d1cc2f40dc2b92f0eba0\n");
  client().call("set_network", {{"sandbox", id}, {"network", Array{}}});
  restart(SIGKILL);
  client().call("reclaim", {{"sandbox", id}});
  CHECK(output_in(id, "grep -c eth0 /proc/net/dev; true") == "0\n");
  client().checkpoint(id);
}

TEST_CASE("one UDP socket talks to several peers at once and the rules hold for each") {
  Online rig("network.open = ['127.0.0.1:7']");
  const sockaddr_storage place = Address::parse("127.0.0.1").value().with_port(7);
  const Fd own(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  REQUIRE(bind(own.get(), reinterpret_cast<const sockaddr*>(&place), sizeof place) == 0);
  const std::string id = rig.with({"11.0.0.2:1000-1198", "[2a00::2]:1000-1198", "127.0.0.1:7"});
  // The host's loopback answers the first datagram once a second has come, by when it is no longer the latest peer.
  const std::jthread host([&] {
    std::array<sockaddr_in, 2> askers{};
    for (sockaddr_in& asker : askers) {
      socklen_t size = sizeof asker;
      eventually([&] {
        return recvfrom(own.get(), nullptr, 0, MSG_DONTWAIT, reinterpret_cast<sockaddr*>(&asker), &size) == 0;
      });
    }
    sendto(own.get(), "host", 4, 0, reinterpret_cast<const sockaddr*>(askers.data()), sizeof(sockaddr_in));
  });
  const Value result = rig.client().call("exec", shell(R"sh(python3 -Sc "
import socket
for family, host, count in (socket.AF_INET6, '2a00::2', 3), (socket.AF_INET, '11.0.0.2', 100):
    s = socket.socket(family, socket.SOCK_DGRAM)
    s.settimeout(60)
    ports = [*range(1000, 1000 + count), 1000]
    for port in ports: s.sendto(b'later', (host, port))
    s.sendto(b'later', (host, 1199))
    s.sendto(b'now', (host, 1198))
    answers = [s.recvfrom(9) for _ in range(count + 2)]
    print(sorted(peer[:2] for _, peer in answers) == [(host, port) for port in sorted(ports + [1198])],
          len({seen_as for seen_as, peer in answers if peer[1] == 1000}))
s.sendto(b'first', ('192.0.0.1', 7))
s.sendto(b'now', (host, 1198))
s.recv(9)
socket.socket(family, socket.SOCK_DGRAM).sendto(b'go', ('192.0.0.1', 7))
print(s.recvfrom(9))")sh",
                                                       {{"sandbox", id}}));
  INFO(result["stderr"].text());
  CHECK(result["stdout"].text() == "True 1\nTrue 1\n(b'host', ('192.0.0.1', 7))\n");
  CHECK(result["network_refused"] == Value(Array{"[2a00::2]:1199", "11.0.0.2:1199"}));
}

/// Holds sockets of every kind, and opens new connections without a break. The end of its input makes it say which
/// still work.
constexpr const char* kSocketHolder = R"(
import socket, sys, threading
def dial(to, kind=socket.SOCK_STREAM):
    one = socket.socket(socket.AF_INET6 if ":" in to[0] else socket.AF_INET, kind)
    one.settimeout(30)
    one.connect(to)
    return one
def get(one):
    one.sendall(b"GET / HTTP/1.0\r\n\r\n")
    return one.recv(1)
def echo(one):
    one.send(b"x")
    return one.recv(1)
def outcome(action, *arguments):
    try: return "ok" if action(*arguments) else "closed"
    except ConnectionError: return "reset"
def redial():
    while True:
        try: get(dial(("11.0.0.2", 8080)))
        except OSError: pass
streams = [dial(("11.0.0.2", 80)), dial(("2a00::2", 80))]
finished = dial(("11.0.0.2", 80))
finished.shutdown(socket.SHUT_WR)
finished.recv(1)
server = socket.create_server(("127.0.0.1", 0))
near, far = dial(server.getsockname()), server.accept()[0]
datagrams = [dial((host, 7), socket.SOCK_DGRAM) for host in ("11.0.0.2", "::ffff:11.0.0.2")]
bound = socket.socket(type=socket.SOCK_DGRAM)
bound.bind(("192.0.0.2", 5000))
bound.connect(("11.0.0.2", 7))
threading.Thread(target=redial, daemon=True).start()
open("/ready", "w").close()
sys.stdin.read()
near.send(b"x")
said = [outcome(get, one) for one in streams] + [outcome(far.recv, 1), outcome(get, dial(("11.0.0.2", 80)))]
print(*said, *(outcome(echo, one) for one in datagrams + [bound]))
)";

TEST_CASE_METHOD(Online, "a sandbox with open connections can be saved and keeps all else") {
  const auto with_sockets = [&](bool detached) {
    const Map terms{{"network", Array{"11.0.0.2", "2a00::2"}}, {"detached", detached}};
    const std::string id = client().call("acquire", terms)["sandbox"].text();
    client().call("spawn", {{"sandbox", id}, {"argv", Array{"python3", "-c", kSocketHolder}}});
    output_in(id, "timeout 100 sh -c 'until [ -e /ready ]; do sleep 0.1; done'");
    return id;
  };
  const auto ask = [&](const std::string& id) {
    CHECK(dial(id, "11.0.0.2/80") == "ok ");
    const Value process = client().call("processes", {{"sandbox", id}})["processes"].items().at(0)["process"];
    client().call("input", {{"sandbox", id}, {"process", process}, {"eof", true}});
    const Value said = client().call("wait", {{"sandbox", id}, {"process", process}});
    return said["stdout"].text() + said["stderr"].text();
  };
  const std::string cut = "reset reset ok ok ok ok ok\n";
  const std::string original = with_sockets(false);
  const std::string copy = client().fork(original).at(0);
  CHECK(ask(copy) == cut);
  CHECK(ask(original) == (has_own_kernel() ? "ok ok ok ok ok ok ok\n" : cut));
  for (const std::string& id : {copy, original}) client().release(id);

  const std::string paused = with_sockets(false);
  client().call("pause", {{"sandbox", paused}});
  client().restore(paused, client().checkpoint(paused).checkpoint);
  CHECK(ask(paused) == cut);
  client().release(paused);

  const std::string detached = with_sockets(true);
  const std::string cut_off = with_sockets(true);
  client().call("set_network", {{"sandbox", cut_off}, {"network", Array{}}});
  restart(SIGTERM);
  CHECK(ask(detached) == cut);
  CHECK(output_in(cut_off, "pgrep -cf '^python3 -c'") == "1\n");  // a standby interpreter may be there too
  for (const std::string& id : {detached, cut_off}) client().release(id);
}

TEST_CASE_METHOD(Online, "a stop keeps a sandbox that has open connections to its own address") {
  const std::string id =
      client().call("acquire", {{"network", Array{"site.test"}}, {"detached", true}})["sandbox"].text();
  const auto run = [&](const std::string& code) {
    const Value ran = client().call("run_code", {{"sandbox", id}, {"code", code}});
    return ran["stdout"].text() + (ran["exception"].is_nil() ? "" : ran["exception"]["name"].text());
  };
  CHECK(run(R"(
import socket
server = socket.create_server(("::", 5000), family=socket.AF_INET6, dualstack_ipv6=True)
def pair(host): return socket.create_connection((host, 5000)), server.accept()[0]
with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as probe:
    probe.connect(("2a00::2", 7))
    own = "192.0.0.2", probe.getsockname()[0]
idle, idle6, full, half = map(pair, own * 2)
full[0].setblocking(False)
while True:
    try: full[0].send(bytes(1 << 20))
    except BlockingIOError: break
half[0].shutdown(socket.SHUT_WR)
for end in pair(own[0]): end.close())")
            .empty());
  restart(SIGTERM);
  CHECK(dial(id, "192.0.0.2/5000") == "ok ");
  CHECK(run("idle[0].send(b'x'); print(idle[1].recv(1))") == (has_own_kernel() ? "b'x'\n" : "TimeoutError"));
  client().release(id);
}

TEST_CASE_METHOD(Online, "a sandbox in a multicast group gets a checkpoint that starts or an error") {
  const std::string id =
      client().call("acquire", {{"network", Array{"site.test"}}, {"detached", true}})["sandbox"].text();
  output_in(id, R"(python3 -c '
import os, socket, time
member = socket.socket(type=socket.SOCK_DGRAM)
member.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, socket.inet_aton("239.1.2.3") + bytes(4))
if os.fork() == 0: time.sleep(500)' >/dev/null 2>&1)");
  if (has_own_kernel()) {
    client().restore(id, client().checkpoint(id).checkpoint);
    return client().release(id);
  }
  CHECK_THAT(refusal([&] { client().checkpoint(id); }), Contains("conflict") && Contains("multicast"));
  CHECK(dial(id, "site.test/80") == "ok ");

  CHECK(daemon().stop(SIGTERM) == 1);
  CHECK_THAT(daemon().log(), Contains(id + ": it is stored, but did not start"));
  restart(SIGTERM);
  client().release(id);
}

TEST_CASE_METHOD(Online, "checkpoints and forks and a restart carry the network's rules") {
  const std::string id =
      client().call("acquire", {{"network", Array{"site.test"}}, {"detached", true}})["sandbox"].text();
  CHECK(dial(id, "site.test/80") == "ok ");
  const std::string saved = client().checkpoint(id).checkpoint;
  const std::string copy = client().fork(id).at(0);
  for (const std::string& one : {id, copy}) CHECK(dial(one, "11.0.0.2/80 other.test/80") == "ok unknown ");
  client().release(copy);
  client().restore(box(), saved);
  CHECK(dial(box(), "site.test/80") == "ok ");
  const Value cut = client().call("acquire", {{"checkpoint", saved}, {"network", Array{}}});
  CHECK(dial(cut["sandbox"].text(), "site.test/80 11.0.0.2/80") == "unknown unreachable ");

  const auto talk = start(
      "exec bash -c 'exec 3<>/dev/tcp/site.test/80; echo; until [ -e /go ]; do sleep 0.1; done; "
      "printf \"GET / HTTP/1.0\\r\\nHost: site.test\\r\\n\\r\\n\" >&3; grep -q hello <&3'");
  if (has_own_kernel()) client().checkpoint(box());
  call("pause");
  output("touch /go");
  CHECK(client().wait(talk)["exit_code"].number() == 0);

  restart(SIGTERM);
  CHECK(dial(id, "site.test/80 other.test/80") == "ok unknown ");
  client().release(id);
}

TEST_CASE_METHOD(Online, "a build's step has a network of its own and git clones through it") {
  CHECK(bash(cat("cd '", site.path(), R"(' && git init -q project && cd project && echo kept >file && git add . &&
    git -c user.name=a -c user.email=a@test commit -qm one && git update-server-info)"))
            .empty());
  write_text(work / "app.toml", R"(warm = 0
warmup = []
network = ["other.test"]
[[step]]
run = "git clone -q http://site.test/project/.git /project; ! curl -s other.test"
network = ["site.test:80"]
[[step]]
run = "curl -fsS other.test >/page"
)");
  CHECK_THAT(bash("sandpool template build app.toml --no-cache"),
             Contains("refused other.test") && !Contains("failed"));
  CHECK(bash("sandpool run -n -t app -- sh -c 'cat /project/file /page; curl -s site.test other.test'") ==
        "kept\nhello\nhello\n");
  bash("sandpool template rm app");
}

}  // namespace
}  // namespace sandpool::testing
