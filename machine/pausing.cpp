// The part of a machine that pauses its guest, gets it ready to be saved, and lets it go on.
#include "core/text.h"
#include "machine/machine.h"

namespace sandpool::machine {
namespace {

/// A VMM that uses less than a core divided by this is not working.
constexpr int kIdleShare = 100;

}  // namespace

io::Task<protocol::Value> Machine::ask(const char* op, Millis limit) {
  return io::with_timeout(loop_, agent_->ask(op), limit, "the guest did not answer within " + format_duration(limit));
}

io::Task<> Machine::ask_if_able(const char* op) {
  const auto inside = co_await tasks_.enter();
  co_await ask(op, kLongestSync).result();
}

// The agent answers nothing else while it looks through a large process.
io::Task<> Machine::hold_processes() {
  const auto inside = co_await tasks_.enter();
  agent_->stop_heartbeat();
  const auto cpu_before = vmm_->gauge()().cpu;
  const std::string limit = format_duration(limits_.start_timeout);
  const io::Task<protocol::Value> call =
      io::with_timeout(loop_, agent_->ask("hold_processes"), limits_.start_timeout,
                       cat("the guest did not get its processes ready to be saved within ", limit,
                           "; try again, or raise limits.start_timeout"));
  const Result<protocol::Value> held = co_await call.result();
  if (held.ok() || held.error().code == Code::unsupported) co_return;  // a stored agent may be unable to
  const bool has_run = vmm_->gauge()().cpu != cpu_before || (events_.disk_is_full && events_.disk_is_full());
  if (held.error().code == Code::timeout && !has_run) fail("the guest did not run at all for " + limit);
  release_processes();
  throw Failure(held.error());
}

// Setting its clock also lets its processes go on.
void Machine::release_processes() {
  agent_->expect_heartbeat(limits_.agent_timeout);
  try_call("set_clock", clock_setting());
}

io::Task<> Machine::pause() {
  const auto inside = co_await tasks_.enter();
  agent_->stop_heartbeat();
  io::Timer deadline(loop_);
  expect_progress(deadline, "pause");
  co_await or_lose(vmm_->pause());
  paused_ = true;
}

io::Task<> Machine::set_running() {
  io::Timer deadline(loop_);
  expect_progress(deadline, "resume");
  co_await or_lose(vmm_->resume());
  paused_ = false;
  if (vmm_->cuts_channel()) agent_->reconnect();
}

io::Task<> Machine::resume() {
  const auto inside = co_await tasks_.enter();
  co_await set_running();
  unplugged_ = false;
  release_processes();
}

// A guest that is paused must run for this, but its processes stay held.
io::Task<> Machine::unplug() {
  const bool was_paused = paused_;
  if (was_paused) co_await set_running();
  Result<protocol::Value> answer = co_await ask("unplug", protocol::guest::kLongestUnplug + kLongestSync).result();
  if (was_paused) co_await pause();
  if (!answer.ok()) {
    throw Failure(answer.error().code,
                  cat("the sandbox was not saved, as its back end must first reset its connections: ",
                      answer.error().message, "; close them, and try again"));
  }
  save_needs_trial_ = protocol::from_result<protocol::guest::Unplugged>(std::move(answer.value())).has_datagram_sockets;
  unplugged_ = true;
}

io::Task<store::PartReader> Machine::freeze() {
  const auto inside = co_await tasks_.enter();
  if (had_network_ && !vmm_->saves_network() && !unplugged_) co_await unplug();
  agent_->stop_heartbeat();
  if (vmm_->needs_quiet_channel()) {
    agent_->set_quiet(true);
    // A write that has begun ends as soon as the guest reads on, and one that is paused never does.
    const TimePoint give_up = Clock::now() + (paused_ ? Millis(0) : kLongestSync);
    while (agent_->writing() && Clock::now() < give_up) co_await io::sleep(loop_, Millis(1));
  }
  io::Timer deadline(loop_);
  expect_work(deadline, "get saved", Clock::now());
  Result<store::PartReader> reader = co_await vmm_->freeze().result();
  agent_->set_quiet(false);
  if (!reader.ok() && reader.error().code == Code::sandbox_lost) fail(reader.error().message);
  co_return std::move(reader.value());
}

io::Task<> Machine::save(std::string folder) {
  const auto inside = co_await tasks_.enter();
  co_await vmm_->save(folder);
}

// A large machine may rightly take minutes, so it is its use of the CPU that tells a slow VMM from one that hangs.
void Machine::expect_work(io::Timer& timer, const char* what, TimePoint since) {
  timer.after(limits_.start_timeout, [this, &timer, what, since, before = vmm_->gauge()().cpu] {
    const bool works = vmm_->gauge()().cpu - before >= limits_.start_timeout / kIdleShare;
    if (works && elapsed(since) < kLongestFreeze) return expect_work(timer, what, since);
    lose(cat("the guest did not ", what, " within ", format_duration(elapsed(since))));
  });
}

}  // namespace sandpool::machine
