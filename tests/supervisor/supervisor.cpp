// The supervisor, with ordinary programs in place of machines.
#include "supervisor/supervisor.h"

#include <fcntl.h>

#include "io/files.h"
#include "io/process.h"
#include "io/unix_socket.h"
#include "tests/support/checks.h"
#include "tests/support/daemon.h"

namespace sandpool::testing {
namespace {

const io::Invocation kSleeper{.argv = {"/bin/sleep", "60"}, .own_session = false};

TEST_CASE("the supervisor tells how its child ended and gives no process twice") {
  const TempFolder folder;
  supervisor::Supervisor parent(folder.path());
  const auto child = parent.start({.argv = {"/bin/sh", "-c", "exit 7"}});
  CHECK_THAT(refusal([&] { parent.claim(child->pid()); }), Contains("is not new"));
  CHECK_THAT(refusal([&] { parent.claim(getpid()); }), Contains("is not the supervisor's child"));
  CHECK(error_of([&] { parent.open_memory(getpid()); }).code == Code::not_found);
  CHECK(child->wait() == 7);
  CHECK_THAT(refusal([&] { parent.start({.argv = {"/no/such"}}); }), Contains("cannot run /no/such"));
}

TEST_CASE("the supervisor keeps for the next daemon only what a journal asks for") {
  const TempFolder folder;
  std::map<std::string, pid_t> pids;
  std::map<std::string, Fd> processes;
  {
    supervisor::Supervisor parent(folder.path());
    parent.configure(
        std::chrono::minutes(1), [](pid_t /*its own*/) { return protocol::Strings(); }, -1);
    for (const std::string name : {"needed", "journalled", "empty", "blank", "bare"}) {
      const auto child = parent.start(kSleeper);
      const auto journal = std::make_shared<Fd>(io::memory_file("journal"));
      write_at(*journal, 0, name == "journalled" ? "x" : "", "a journal");
      if (name == "blank") write_at(*journal, 1, "x", "a journal");
      if (name != "bare") parent.keep(child->pid(), {"test", name, pids["needed"], {{"journal", journal}}});
      processes[name] = io::open_process(pids[name] = child->pid());
      child->let_go();
    }
  }
  supervisor::Supervisor parent(folder.path());
  std::set<std::string> labels;
  for (const supervisor::Survivor& one : parent.survivors()) labels.insert(one.label);
  CHECK(labels == std::set<std::string>{"journalled", "needed"});
  for (const auto& [name, process] : processes) CHECK(io::has_ended(process.get()) == !labels.contains(name));
  for (const std::string& name : labels) parent.take_over(pids[name]);
}

TEST_CASE("the supervisor refuses another version and a caller who cannot open its folder") {
  const TempFolder folder;
  supervisor::Supervisor parent(folder.path());
  const auto greet = [&](uint64_t version, const std::string& shown) {
    supervisor::Wire wire(io::connect_to(folder / supervisor::kSocketName));
    const Fd proof = open_file(shown, O_RDONLY);
    wire.send(protocol::to_map(supervisor::Hello{version, static_cast<uint64_t>(getpid())}), std::array{proof.get()});
    return protocol::Value(wire.receive().fields)["error"]["message"].text();
  };
  CHECK_THAT(greet(99, folder.path()), Contains("speaks version 1 and not 99"));
  CHECK_THAT(greet(supervisor::kVersion, "/"), Contains("belongs to another user"));
  CHECK(parent.start({.argv = {"/bin/true"}})->wait() == 0);
}

}  // namespace
}  // namespace sandpool::testing
