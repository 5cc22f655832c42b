// The channel to a real agent, through a relay that keeps cutting it.
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <thread>

#include "io/unix_socket.h"
#include "pool/sandbox.h"
#include "pool/templates.h"
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

/// Passes `budget` bytes in all, then drops both sides, with whatever was on its way.
void relay(Fd host, Fd guest, size_t budget) {
  std::array<pollfd, 2> ends{pollfd{host.get()}, pollfd{guest.get()}};
  std::array<std::string, 2> towards;
  std::string buffer(16 * kKiB, '\0');
  while (budget > 0) {
    for (size_t i = 0; i < 2; ++i)
      ends.at(i).events = static_cast<short>(towards.at(i).empty() ? POLLIN : POLLIN | POLLOUT);
    poll(ends.data(), ends.size(), -1);
    for (size_t i = 0; i < 2; ++i) {
      const ssize_t got = recv(ends.at(i).fd, buffer.data(), buffer.size(), MSG_DONTWAIT);
      if (got == 0 || (got < 0 && errno != EAGAIN)) return;
      towards.at(1 - i).append(buffer, 0, std::max<ssize_t>(got, 0));
      std::string& out = towards.at(i);
      const size_t sent = std::max<ssize_t>(
          send(ends.at(i).fd, out.data(), std::min(out.size(), budget), MSG_DONTWAIT | MSG_NOSIGNAL), 0);
      out.erase(0, sent);
      budget -= sent;
    }
  }
}

class CuttingMachine final : public vmm::Machine {
 public:
  explicit CuttingMachine(std::unique_ptr<vmm::Machine> real) : real_(std::move(real)) {}

  void connect(std::function<void(Result<Fd>)> done) override {
    real_->connect([this, done](Result<Fd> guest) {
      if (!guest.ok()) return done(guest.error());
      auto ends = io::socket_pair();
      relays_.emplace_back(relay, std::move(ends.second), std::move(guest.value()), dice_.below(1'500'000));
      done(std::move(ends.first));
    });
  }

  void save(const std::string& folder, std::function<void(Status)> done) override { real_->save(folder, done); }
  void stop(io::Task done) override { real_->stop(done); }
  std::string last_words() override { return real_->last_words(); }
  int pid() const override { return real_->pid(); }

 private:
  Dice dice_{5};
  std::vector<std::jthread> relays_;
  std::unique_ptr<vmm::Machine> real_;
};

TEST_CASE("a stream resumes without loss after cuts in the middle of frames") {
  require_backend();
  const Config config{.backend = backend_under_test()};
  const std::atomic<bool> never = false;
  const auto backend = vmm::make_backend(config);
  const pool::Template source =
      pool::prepare_template(config.cache_dir, {}, *backend, {never, [](std::string_view /*step*/) {}});

  const TempFolder folder;
  io::Loop loop;
  io::Workers workers(loop, 1);
  bool ready = false;
  std::string lost;
  pool::Sandbox sandbox(loop, "cut", config.limits,
                        [&](vmm::Machine::Events events) {
                          return std::make_unique<CuttingMachine>(
                              source.snapshot->restore({loop, workers}, folder / "machine", std::move(events)));
                        },
                        {[&] { ready = true; }, [&](const std::string& why) { lost = why; }});
  loop.run_until([&] { return ready || !lost.empty(); });
  REQUIRE(lost.empty());

  pool::Agent& agent = *sandbox.agent();
  const std::string data = Dice(6).bytes(16 * kMiB);
  std::string_view unsent = data;
  std::string echoed;
  bool ended = false;
  const auto id = agent.next_id();
  const auto feed = [&] {
    if (unsent.empty()) return;
    unsent.remove_prefix(agent.write(id, unsent));
    if (unsent.empty()) agent.end_input(id);
  };
  agent.call("exec", shell("cat", {{"stdin_open", true}}),
             {[&](const Result<Value>& /*status*/) { ended = true; },
              [&](std::string_view /*stream*/, const std::string& bytes) {
                echoed += bytes;
                agent.consumed(id, bytes.size());
              },
              feed});
  feed();
  loop.run_until([&] { return ended || !lost.empty(); });
  CHECK_THAT(lost, Catch::Equals(""));
  CHECK((echoed == data));
  CHECK(agent.counters().connections > 20);

  bool stopped = false;
  sandbox.stop({}, [&] { stopped = true; });
  loop.run_until([&] { return stopped; });
  CHECK(names_in(folder.path()).empty());
}

}  // namespace
}  // namespace sandpool::testing
