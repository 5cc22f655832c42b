// A daemon whose sandboxes have a network. It and the servers are in two namespaces of the test's own, which lead
// nowhere else, so the public addresses here are no real host's.
#pragma once

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>

#include "io/process.h"
#include "tests/conformance/fixture.h"

namespace sandpool::testing {

inline constexpr std::array<std::pair<const char*, const char*>, 2> kResolverFiles{
    {{"/etc/nsswitch.conf", "hosts: files\n"},
     {"/etc/hosts",
      "127.0.0.1 localhost\n11.0.0.2 site.test a.wild.test shared.test unsigned.test\n11.0.0.3 other.test\n2a00::2 "
      "six.test\n"
      "11.0.0.1 host.test\n10.0.0.2 inner.test\n"}}};

class Internet {
 public:
  Internet() {
    require_backend();
    if (!find_program("ip") || !find_program("python3") || !find_program("openssl"))
      skip("it needs ip, python3 and openssl");
    if (unshare(CLONE_NEWNS | CLONE_NEWNET) < 0) skip("it needs to make network namespaces: " + errno_text(errno));
    check(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), "cannot part the mounts");
    for (const auto& [path, text] : kResolverFiles) {
      write_text(site / base_name(path), text);
      check(mount((site / base_name(path)).c_str(), path, nullptr, MS_BIND, nullptr), "cannot cover", path);
    }
    write_text(site / "index.html", "hello\n");
    server_.emplace(io::Invocation{
        {"/usr/bin/python3", SANDPOOL_SOURCE "/tests/conformance/internet.py"}, {"PATH=/usr/bin"}, site.path()});
    setenv("SSL_CERT_FILE", (site / "cert.pem").c_str(), 1);  // for the daemon
    check(unshare(CLONE_NEWNET), "cannot make a namespace");
    io::run_tool({{"/bin/sh", "-ec", R"(
      ip link set lo up
      ip route add local 2a01::/64 dev lo
      ip link add near type veth peer name far netns $0
      join() { link=$1; shift; for one; do echo addr add $one dev $link nodad; done; echo link set $link up; }
      join near 11.0.0.1/24 2a00::1/64 | ip -batch -
      join far 11.0.0.2/24 11.0.0.3/24 2a00::2/64 | nsenter -t $0 -n ip -batch -)",
                   cat(server_->pid())},
                  {"PATH=/usr/sbin:/usr/bin:/sbin:/bin"}});
    REQUIRE(eventually([&] { return access((site / "ready").c_str(), F_OK) == 0; }));
  }
  Internet(const Internet&) = delete;
  Internet& operator=(const Internet&) = delete;

  ~Internet() {
    for (const auto& file : kResolverFiles) umount2(file.first, MNT_DETACH);
    setns(home_.get(), CLONE_NEWNET);
    unsetenv("SSL_CERT_FILE");
  }

  /// A line for each request that has come to the ports 443 and 8000 since the last call.
  std::string take_seen() {
    const std::string all = read_text(site / "seen");
    return all.substr(std::exchange(seen_, all.size()));
  }

  TempFolder site;

 private:
  Fd home_ = open_file("/proc/thread-self/ns/net", O_RDONLY);
  std::optional<io::Child> server_;
  size_t seen_ = 0;
};

struct Online : Internet, Terminal {
  explicit Online(const std::string& config = "") : Terminal(config + "\ntemplates.default.warm = 1") {}

  std::string with(const Array& rules) { return client().call("acquire", {{"network", rules}})["sandbox"].text(); }

  std::vector<pid_t> helpers(const std::string& name) { return helpers_under(supervisor(), name); }
  /// Gives how many there were.
  size_t kill_helpers(const std::string& name) {
    return std::ranges::count_if(helpers(name), [](pid_t pid) { return kill(pid, SIGKILL) == 0; });
  }

  /// For each, "ok", "refused", "unknown" or "unreachable". One that got no answer would be "late".
  std::string dial(const std::string& sandbox, const std::string& targets) {
    return output_in(sandbox, cat("for to in ", targets, R"(; do
      case $(timeout 20 bash -c "exec 3<>/dev/tcp/$to" 2>&1 || echo "$?") in
        '') printf 'ok ';; *refused*) printf 'refused ';; *unreachable* | *'No route'*) printf 'unreachable ';;
        *'not known'* | *'name resolution'*) printf 'unknown ';; *) printf 'late ';;
      esac; done)"));
  }
};

}  // namespace sandpool::testing
