// What the proxy costs: sandboxes with a rule for an address, with a rule for a name, and with a secret, in turn.
#include <sched.h>
#include <sys/mount.h>

#include "bench/bench.h"
#include "io/process.h"

namespace sandpool::bench {
namespace {

using protocol::Array;

enum Access : size_t { by_address, by_name, with_secret, kAccesses };

/// Each function gives one figure. No side looks the name up while it is timed.
constexpr const char* kNetworkClient = R"(
import os, socket, ssl, statistics, time
context = ssl._create_unverified_context()
piece = bytearray(1 << 20)
try: socket.gethostbyname("site.test")
except OSError: pass
def exchange(port, tls, down, up=0):
    began = time.perf_counter()
    peer = socket.create_connection(("192.0.0.1", port))
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with context.wrap_socket(peer, server_hostname="site.test") if tls else peer as peer:
        head = f"PUT /{down} HTTP/1.1\r\nHost: site.test\r\nKey: {os.getenv('KEY')}\r\nContent-Length: {up}\r\n\r\n"
        peer.sendall(head.encode())
        for _ in range(up >> 20): peer.sendall(piece)
        left = len(f"HTTP/1.1 200 OK\r\nContent-Length: {down}\r\n\r\n") + down
        while left > 0 and (got := peer.recv_into(piece)): left -= got
    assert left == 0
    return time.perf_counter() - began
def connect(port, tls): return 1000 * statistics.median(exchange(port, tls, 0) for _ in range(15))
def download(port, tls): return 32 / exchange(port, tls, 32 << 20)
def upload(port, tls): return 32 / exchange(port, tls, 0, 32 << 20)
)";

/// For this process and its children alone.
void name_the_loopback(const std::string& hosts_file) {
  write_text(hosts_file, "127.0.0.1 localhost site.test\n");
  check(unshare(CLONE_NEWNS), "cannot make a mount namespace, which needs root");
  check(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), "cannot part the mounts");
  check(mount(hosts_file.c_str(), "/etc/hosts", nullptr, MS_BIND, nullptr), "cannot cover /etc/hosts");
}

std::vector<pid_t> proxies_of(Client& client) {
  return testing::helpers_under(static_cast<pid_t>(client.call("stats")["supervisor_pid"].number()), "sandpool-proxy");
}

}  // namespace

void network_cost(Report& report) {
  const testing::TempFolder site;
  name_the_loopback(site / "hosts");
  const io::Child server(
      {{"/usr/bin/python3", SANDPOOL_SOURCE "/bench/web_server.py"}, {"PATH=/usr/bin"}, site.path()});
  require(testing::eventually([&] { return access((site / "ports").c_str(), F_OK) == 0; }),
          "the server does not start");
  const std::string both = read_text(site / "ports");
  const std::vector<std::string_view> ports = split(both, ' ');
  setenv("SSL_CERT_FILE", (site / "cert.pem").c_str(), 1);
  const Daemon daemon("network = {open = ['127.0.0.1'], bandwidth = '64GiB'}\ntemplates.default.warm = 1");
  unsetenv("SSL_CERT_FILE");
  Client client = daemon.connect();
  client.call("add_secret", {{"secret", "KEY"},
                             {"value", "the benchmark's key"},
                             {"hosts", Array{cat("http://site.test:", ports[0]), cat("site.test:", ports[1])}}});

  const auto value_of = [&](const std::string& sandbox, const std::string& code) {
    const protocol::Value ran = client.call("run_code", {{"sandbox", sandbox}, {"code", code}});
    if (!ran["exception"].is_nil())
      require(false, "the guest's client failed: " + ran["exception"]["traceback"].text());
    return ran["stdout"].text();
  };
  const auto start = [&](Array rules, Array secrets) {
    std::string id =
        client.call("acquire", {{"network", std::move(rules)}, {"secrets", std::move(secrets)}})["sandbox"].text();
    value_of(id, kNetworkClient);
    return id;
  };
  start({}, {});
  std::array<std::string, kAccesses> boxes{start({"127.0.0.1"}, {})};
  report.at_most("proxies for no rules, and for a rule for an address", proxies_of(client).size(), "", 0);
  boxes[by_name] = start({"site.test"}, {});
  const pid_t checking = proxies_of(client).at(0);
  boxes[with_secret] = start({"site.test"}, {"KEY"});
  settle(daemon, kAccesses + 1);

  const size_t rounds = backend_measured()->isolation() == "emulated" ? 11 : 41;
  for (const size_t tls : {0, 1}) {
    for (const std::string_view what : {"connect", "download", "upload"}) {
      std::array<Samples, kAccesses> samples;
      for (size_t turn = 0; turn < rounds * kAccesses; ++turn) {
        const size_t side = (turn + turn / kAccesses) % kAccesses;
        samples.at(side).push_back(
            std::stod(value_of(boxes.at(side), cat("print(", what, "(", ports[tls], ",", tls, "))"))));
      }
      const auto ratio = [&](Access side) { return samples.at(side).median() / samples[by_address].median(); };
      const bool is_time = what == "connect";
      Report::figure(cat(what, is_time ? " and one request" : "", tls == 1 ? ", TLS" : ", plain", ", by address"),
                     samples[by_address].median(), is_time ? "ms" : "MiB/s");
      is_time ? report.at_most("  with the name checked", ratio(by_name), "times", 1.1)
              : report.at_least("  with the name checked", ratio(by_name), "times", 0.9);
      Report::figure("  with a secret", ratio(with_secret), "times");
    }
  }
  Report::figure("private memory of a proxy that checks names", private_mib(checking), "MiB");
  for (const pid_t proxy : proxies_of(client)) {
    if (proxy != checking) Report::figure("  and of one that opens TLS", private_mib(proxy), "MiB");
  }
  umount2("/etc/hosts", MNT_DETACH);
}

}  // namespace sandpool::bench
