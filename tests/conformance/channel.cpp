// The channel to a real agent, through a relay that keeps cutting it.
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <thread>

#include "io/unix_socket.h"
#include "machine/machine.h"
#include "templates/configured.h"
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

class CuttingVmm final : public vmm::Vmm {
 public:
  CuttingVmm(std::unique_ptr<vmm::Vmm> real, bool lane) : lane_(lane), real_(std::move(real)) {}

  Fd connect() override {
    Fd guest = real_->connect();
    auto ends = io::socket_pair();
    relays_.emplace_back(relay, std::move(ends.second), std::move(guest),
                         sparse_ ? 33'000 + dice_.below(size_t{64} << dice_.below(14)) : dice_.below(1'500'000));
    return std::move(ends.first);
  }

  io::Task<> start() override { return real_->start(); }
  void confirm() override { real_->confirm(); }
  void yield_cpu(bool yielding) override { real_->yield_cpu(yielding); }
  Fd take_lane() override { return lane_ ? real_->take_lane() : Fd(); }
  io::Task<> save(std::string folder) override { return real_->save(folder); }
  io::Task<> pause() override { return real_->pause(); }
  io::Task<> resume() override { return real_->resume(); }
  io::Task<> insert_workspace(io::Workers& workers, std::string image) override {
    return real_->insert_workspace(workers, image);
  }
  store::PartReader read_ahead() override { return real_->read_ahead(); }
  io::Task<store::PartReader> freeze() override { return real_->freeze(); }
  io::Task<> stop() override { return real_->stop(); }
  std::string last_words() override { return real_->last_words(); }
  int pid() const override { return real_->pid(); }
  int child_pid() const override { return 0; }
  std::shared_ptr<Fd> journal() const override { return nullptr; }

 private:
  bool lane_;
  /// Whether the lane takes nearly all bytes off the connection. On gVisor, most pieces are too small for it.
  bool sparse_ = lane_ && has_own_kernel();
  Dice dice_{5};
  std::vector<std::jthread> relays_;
  std::unique_ptr<vmm::Vmm> real_;
};

TEST_CASE("a stream resumes without loss after cuts in the middle of frames") {
  const auto backend = require_backend();
  const bool lane = GENERATE(false, true);
  const Config config;
  templates::Recipe recipe;
  const machine::LoadedSnapshot source = templates::prepare_template(config, recipe, backend, {});

  const TempFolder folder;
  io::Loop loop = loop_or_skip();
  io::Workers workers(loop, 1);
  std::string lost;
  const auto restore = [&](vmm::Vmm::OnExit on_exit) {
    return std::make_unique<CuttingVmm>(
        source.snapshot->restore({loop, workers}, folder / "machine", std::move(on_exit)), lane);
  };
  machine::Machine machine(loop, "cut", config.limits, restore, {[&](const std::string& why) { lost = why; }});
  io::block_on(loop, machine.start({})).value();

  channel::Agent& agent = *machine.agent();
  const std::string data = Dice(6).bytes(16 * kMiB);
  std::string_view unsent = data;
  std::string echoed;
  bool closed = false;
  bool ended = false;
  const auto id = agent.next_id();
  const auto feed = [&] {
    for (size_t taken = 1; taken > 0 && !unsent.empty(); unsent.remove_prefix(taken)) taken = agent.write(id, unsent);
    closed = closed || (unsent.empty() && agent.end_input(id));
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
  CHECK_THAT(lost, Equals(""));
  CHECK((echoed == data));
  CHECK(agent.counters().connections > (lane ? 5 : 20));
  CHECK((agent.counters().lane_bytes >= data.size()) == lane);

  io::block_on(loop, machine.stop({})).value();
  CHECK(names_in(folder.path()).empty());
}

}  // namespace
}  // namespace sandpool::testing
