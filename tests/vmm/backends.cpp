// Finding and choosing back ends, with stand-ins that only state a version, and reading a VMM's answers.
#include "vmm/backends.h"

#include "io/host.h"
#include "io/unix_socket.h"
#include "protocol/fields.h"
#include "tests/support/daemon.h"
#include "tests/support/skips.h"
#include "vmm/http/client.h"
#include "vmm/program.h"
#include "vmm/qemu/qmp.h"

namespace sandpool::testing {
namespace {

struct StandIns {
  StandIns() {
    config.jail.enabled = false;  // they are scripts
    provide("qemu", "echo 'QEMU emulator version 7.2.0 (Debian)'");
    provide("gvisor", "echo 'runsc version release-20250101.0'");
    provide("firecracker", "echo 'Firecracker v1.16.1'");
    provide("cloud-hypervisor", "echo 'cloud-hypervisor v53.0'");
  }

  void provide(const std::string& backend, const std::string& script) {
    write_text(config.binaries[backend] = folder / backend, "#!/bin/sh\n" + script, 0755);
  }
  std::string objection(const char* backend) {
    return refusal([&] { vmm::choose_backend(config, backend); });
  }

  TempFolder folder;
  Config config;
};

TEST_CASE("versions compare by their numbers") {
  CHECK(vmm::is_older("7.1.99", "7.2"));
  CHECK(vmm::is_older("1.9.0", "1.16.1"));
  CHECK(vmm::is_older("1.16.0-dev (99)", "1.16.1"));
  CHECK(vmm::is_older("0.0~20221219.0", "20240729"));
  CHECK(vmm::is_older("unknown", "1"));
  CHECK_FALSE(vmm::is_older("0.0~20240729.0", "20240729"));
  CHECK_FALSE(vmm::is_older("release-20260817.0", "20240729"));
  CHECK_FALSE(vmm::is_older("10.0.2 (Debian 1:10.0)", "7.2"));
  CHECK_FALSE(vmm::is_older("53.0-dirty", "53"));
}

TEST_CASE_METHOD(StandIns, "a VMM that is missing or too old or broken is refused with its own words") {
  for (const char* backend : {"qemu", "firecracker", "cloud-hypervisor", "gvisor"}) {
    const std::string remedy = cat("or set ", backend, ".binary");
    provide(backend, "echo 'libfoo.so: not found' >&2; exit 127");
    CHECK_THAT(objection(backend), Contains("exited with code 127: libfoo.so: not found") && Contains(remedy));
    provide(backend, "echo 'frobnicator 99'");
    CHECK_THAT(objection(backend), Contains("calls itself 'frobnicator 99'"));
    provide(backend, "");
    CHECK_THAT(objection(backend), Contains("calls itself ''"));
    config.binaries[backend] = "/nowhere";
    CHECK_THAT(objection(backend), Contains("unsupported: cannot find the program '/nowhere'") && Contains(remedy));
  }
  provide("gvisor", "echo 'runsc version 0.0~20221219.0'");
  CHECK_THAT(objection("gvisor"), Contains("20221219") && Contains("20240729 or later") && Contains("backports"));
}

TEST_CASE_METHOD(StandIns, "auto prefers the memory-safe VMMs where there is KVM and never takes gVisor") {
  const bool kvm = io::kvm_problem().empty();
  for (const char* first : {"firecracker", "cloud-hypervisor", "qemu"}) {
    const vmm::Choice choice = vmm::choose_backend(config, "auto");
    CHECK(choice.backend->name() == (kvm ? first : "qemu"));
    CHECK(choice.backend->isolation() == (kvm ? "kvm" : "emulated"));
    CHECK_THAT(choice.why, Contains("KVM") || Contains("not firecracker: cannot find"));
    config.binaries[first] = "/nowhere";
  }
  CHECK_THAT(objection("auto"), Contains("qemu-system-x86"));
}

TEST_CASE_METHOD(StandIns, "an isolation that is not required is refused for any template") {
  config.qemu_accel = "emulated";
  config.require_isolation = {"kvm", "gvisor"};
  config.templates = {{.name = "a", .backend = "gvisor"}, {.name = "b"}};
  CHECK_THAT(refusal([&] { vmm::choose_backends(config); }),
             Contains("template b would run on qemu with the isolation emulated") && Contains("backend = \"gvisor\""));
  CHECK(vmm::survey(config).back().status == "problem");

  config.require_isolation = {};
  CHECK(vmm::weakest(vmm::choose_backends(config)).isolation() == "emulated");
  CHECK_THAT(vmm::survey(config).back().detail, Contains("b runs on qemu (emulated)") && Contains("gVisor"));

  config.require_isolation = {"gvisor"};
  config.backend = "gvisor";
  CHECK(vmm::choose_backends(config).size() == 2);
  CHECK(vmm::survey(config).back().status == "ok");
}

TEST_CASE("a new kernel on the host keeps saved memory usable unless the back end needs the same one") {
  const store::Traits before{"qemu", "kvm", "7.2", 1, "model\t: 1\nflags\t: fpu invpcid_single pti invpcid vnmi\n"};
  store::Traits after = before;
  after.cpu = "model\t: 1\nflags\t: fpu invpcid user_shstk\n";
  CHECK(store::misfit(before, after).empty());
  CHECK(store::misfit(after, before).empty());
  after.cpu = "model\t: 1\nflags\t: fpu\n";
  CHECK_THAT(store::misfit(before, after), Contains("'invpcid'"));

  const auto stored_on = [&](std::optional<std::string> kernel) {
    store::Traits traits = before;
    traits.kernel = std::move(kernel);
    return protocol::from_map<store::Traits>(protocol::to_map(traits));
  };
  CHECK(store::misfit(stored_on("6.1"), stored_on("6.1")).empty());
  CHECK(store::misfit(stored_on({}), stored_on("6.1")).empty());
  CHECK_THAT(store::misfit(stored_on("6.1"), stored_on("6.12")), Contains("Linux 6.1, this host has 6.12"));
}

TEST_CASE("a VMM's answers are read however they are cut up and never without limit") {
  const std::string wire =
      "HTTP/1.1 204 \r\nServer: x\r\n\r\nHTTP/1.1 200 OK\r\n\r\nHTTP/1.1 400 \r\nContent-Length: 5\r\n\r\na\r\n\r\n";
  for (size_t step = 1; step <= wire.size(); ++step) {
    vmm::http::ResponseReader reader;
    std::string seen;
    for (size_t at = 0; at < wire.size(); at += step) {
      reader.feed(wire.substr(at, step));
      while (const auto response = reader.next()) seen += cat(response->status, response->body, ";");
    }
    REQUIRE(seen == "204;200;400a\r\n\r\n;");
  }
  for (const std::string& bad : {std::string(70'000, 'x'), std::string("SSH-2.0-OpenSSH\r\n\r\n"),
                                 std::string("HTTP/1.1 200 \r\nContent-Length: -1\r\n\r\n"),
                                 std::string("HTTP/1.1 200 \r\nContent-Length: 70000\r\n\r\n")}) {
    vmm::http::ResponseReader reader;
    reader.feed(bad);
    CHECK_THAT(refusal([&] { reader.next(); }), Contains("unreadable"));
  }
}

TEST_CASE("a QEMU that floods its control socket is heard only at a bounded rate") {
  io::Loop loop = loop_or_skip();
  auto [ours, theirs] = io::socket_pair();
  set_nonblocking(theirs.get());
  std::string flood;
  while (flood.size() < 4000) flood += "{\"event\":\"x\"}\n";
  size_t heard = 0;
  const auto on_event = [&](std::string_view /*event*/, std::string_view /*status*/) { ++heard; };
  const TimePoint start = Clock::now();
  const vmm::qemu::Qmp qmp(loop, std::move(ours), {on_event, [](const std::string& error) { FAIL(error); }},
                           vmm::qemu::Qmp::Start::fresh);
  loop.run_until([&, fd = theirs.get()] {
    CHECK((write(fd, flood.data(), flood.size()) == std::ssize(flood) || errno == EAGAIN));
    return heard > 7000;
  });
  CHECK(elapsed(start) > Millis(400));
}

}  // namespace
}  // namespace sandpool::testing
