#include "machine/machine.h"

#include <sys/stat.h>

#include "core/ids.h"
#include "core/text.h"
#include "protocol/ops/interaction.h"

namespace sandpool::machine {
namespace {

using protocol::Value;

/// A fork reads its clock's setting about halfway through its first call.
constexpr Millis kClockTolerance{50};
constexpr size_t kEntropyBytes = 64;
constexpr size_t kQuotedOutput = 1 * kKiB;

uint64_t wall_clock_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

/// Empty if a script's step has succeeded.
std::string fault_in(Result<Value>& result, bool python, std::string_view output) {
  if (!result.ok()) return "failed: " + result.error().message;
  if (!python) {
    const uint64_t code = result.value()["exit_code"].number();
    return code == 0 ? "" : cat("exited with code ", code, trim(output).empty() ? "" : ": ", printable(trim(output)));
  }
  const auto raised = protocol::from_result<protocol::CodeOutcome>(std::move(result.value())).exception;
  return raised ? "raised " + printable(cat(raised->name, ": ", raised->message).substr(0, kQuotedOutput)) : "";
}

}  // namespace

protocol::Map clock_setting() { return protocol::to_map(protocol::guest::SetClock{wall_clock_ns()}); }

Machine::Machine(io::Loop& loop, std::string name, const Limits& limits, const MakeVmm& make_vmm, Events events,
                 std::shared_ptr<const Origin> origin)
    : loop_(loop),
      name_(std::move(name)),
      limits_(limits),
      events_(std::move(events)),
      origin_(std::move(origin)),
      vmm_(make_vmm([this](const std::string& why) { lose(why); })),
      tasks_(loop) {}

io::Task<> Machine::start(StartOptions options) {
  const auto inside = co_await tasks_.enter();
  batching_ = options.batching;
  io::Timer deadline(loop_);
  expect_progress(deadline, "start", options.limit);
  co_await or_lose(vmm_->start());
  open_channel(vmm_->from_fork_server());
  if (options.before_processes) {
    deadline.cancel();
    co_await options.before_processes();
    expect_progress(deadline, "start", options.limit);
  }
  co_await or_lose(greet_agent(options.memory));
  deadline.cancel();
  if (options.memory != Memory::own && options.after_copy) co_await run(after_copy_script(*options.after_copy));
}

protocol::guest::Init Machine::identity(const std::string& name) const {
  return {name, {random_bytes(kEntropyBytes)}, wall_clock_ns(), batching_, agent_->has_lane()};
}

// The new channel has a new epoch, so the agent drops the last daemon's calls. It may first have to finish one of them.
io::Task<> Machine::rejoin(Past past) {
  workspace_ = past.workspace;
  const auto inside = co_await tasks_.enter();
  batching_ = past.batching;
  had_network_ = past.had_network;
  io::Timer deadline(loop_);
  expect_work(deadline, "run again", Clock::now());
  co_await or_lose(vmm_->start());
  deadline.cancel();
  open_channel(false);
  agent_->expect_heartbeat(std::max(limits_.start_timeout, limits_.agent_timeout));
  co_await or_lose(agent_->ask("ping"));
  if (!past.paused) co_return release_processes();
  co_await or_lose(hold_processes());
  co_await pause();
}

void Machine::open_channel(bool is_idle) {
  const channel::Agent::Events events{.connect = [this] { return vmm_->connect(); },
                                      .on_lost = [this](const std::string& why) { lose(why); },
                                      .may_be_held_up = events_.disk_is_full,
                                      .may_go_unanswered = vmm_->cuts_channel(),
                                      .starts_idle = is_idle};
  agent_ = std::make_shared<channel::Agent>(loop_, events, batching_, vmm_->take_lane());
}

io::Task<> Machine::greet_agent(Memory memory) {
  if (memory == Memory::rolled_back) try_call("rolled_back");  // a stored agent may not know it
  if (memory == Memory::borrowed) try_call("set_processes_aside");
  const TimePoint sent = Clock::now();
  const io::Task<Value> initialised = agent_->ask("init", protocol::to_map(identity(name_)));
  co_await initialised;
  vmm_->confirm();
  agent_->expect_heartbeat(limits_.agent_timeout);
  // If the guest was slow to read that, its time was stale. Calls run in order: nobody need wait for this.
  if (!vmm_->from_fork_server() || elapsed(sent) > kClockTolerance) tasks_.spawn(set_clock());
}

io::Task<> Machine::set_clock() { return or_lose(agent_->ask("set_clock", clock_setting())); }

io::Task<> Machine::run(Script script, Limit limit) {
  const auto inside = co_await tasks_.enter();
  io::Timer deadline(loop_);
  expect_progress(deadline, script.key == "after_copy" ? "finish its after_copy command" : "finish its set-up commands",
                  limit);
  script_is_cut_ = false;
  for (const Script::Step& step : script.steps) {
    if (!script_is_cut_ || !step.optional) co_await or_lose(run_step(script, step));
    step_output_.clear();
  }
  co_await set_clock();
}

io::Task<> Machine::run_step(const Script& script, const Script::Step& step) {
  const bool python = step.op != "exec";
  protocol::NewProcess new_process = script.new_process;
  new_process.argv = step.argv;
  const protocol::RunCode code{new_process, step.argv[0], new_process.env, {}, step.reset};
  const auto keep_end = [this](std::string_view event, std::string_view data) {
    if (event != protocol::guest::kOutcomeEvent) step_output_ += data;
    step_output_.erase(0, step_output_.size() - std::min(step_output_.size(), kQuotedOutput));
  };
  const io::Task<Value> call =
      agent_->ask(step.op, python ? protocol::to_map(code) : protocol::to_map(new_process), keep_end);
  Result<Value> result = co_await call.result();
  const std::string fault = script.may_fail ? "" : fault_in(result, python, step_output_);
  if (fault.empty()) co_return;
  throw Failure(Code::sandbox_lost,
                cat(python ? "the code " : cat("the ", script.key, " command "), title_of(step.argv), " ", fault));
}

void Machine::try_call(const char* op, protocol::Map arguments) {
  try {
    agent_->call(op, std::move(arguments), {});
  } catch (const Failure&) {
    // Its tenant has filled the agent with calls.
  }
}

void Machine::connect(network::HostNetwork& host, network::Firewall::Settings firewall,
                      network::HelperSupervision supervision, network::SurvivingHelpers survived) {
  // The guest keeps its interface from one daemon to the next, so only the end of a new call takes that down.
  if (had_network_ && !network_ && !firewall.needs_interface()) agent_->abandon(agent_->call("network", {}, {}));
  network_.reset();
  supervision.machine = vmm_->child_pid();
  supervision.journal = vmm_->journal();
  if (firewall.needs_interface())
    network_.emplace(host, agent_, std::move(firewall), std::move(supervision), std::move(survived));
  had_network_ = had_network_ || network_;
}

io::Task<> Machine::insert_workspace(io::Workers& workers, store::Pin entry, std::string image) {
  const auto inside = co_await tasks_.enter();
  io::Timer deadline(loop_);
  expect_progress(deadline, "take its workspace", kLongestFreeze);
  co_await vmm_->insert_workspace(workers, image);
  workspace_ = std::move(entry);
}

io::Task<> Machine::insert_volume(io::Workers& workers, vmm::VolumeFile volume) {
  const auto inside = co_await tasks_.enter();
  io::Timer deadline(loop_);
  expect_progress(deadline, "take a volume");
  co_await vmm_->insert_volume(workers, volume);
}

io::Task<> Machine::flush_volumes() {
  if (!writes_volume_ || paused_ || !agent_) co_return;
  const auto inside = co_await tasks_.enter();
  agent_->stop_heartbeat();
  co_await ask("flush_volumes", kLongestFlush);
}

io::Task<> Machine::resize(Size size, Size now) {
  const auto inside = co_await tasks_.enter();
  const auto if_other = [&](uint64_t Size::*part) {
    return size.*part != now.*part ? std::optional(size.*part) : std::nullopt;
  };
  const protocol::guest::SetSize change{{if_other(&Size::vcpus), if_other(&Size::memory), if_other(&Size::disk)}};
  io::Timer deadline(loop_);
  expect_progress(deadline, "take its size");
  const io::Task<Value> asked = agent_->ask("set_size", protocol::to_map(change));
  const Result<Value> resized = co_await asked.result();
  if (resized.ok()) co_return;
  const Error& error = resized.error();
  throw Failure(error.code, cat("the sandbox cannot have that size: ",
                                error.code == Code::unsupported ? "an older sandpool saved it; build its template again"
                                                                : error.message));
}

vmm::Vmm::Gauge Machine::gauge() const {
  if (!measures_disk_) return vmm_->gauge();
  return [gauge = vmm_->gauge(), file = vmm_->scratch_file()] {
    io::Usage usage = gauge();
    if (struct stat status{}; lstat(file.c_str(), &status) == 0) usage.disk = status.st_blocks * S_BLKSIZE;
    return usage;
  };
}

void Machine::note_usage(const io::Usage& usage) {
  const TimePoint now = Clock::now();
  if (usage.memory == 0 || usage.cpu < reading_.usage.cpu) return;  // it has ended, or the last reading is the newer
  const bool is_first = reading_.usage.memory == 0;  // one that was taken over has used CPU for an unknown time
  const std::chrono::duration<double> used = usage.cpu - reading_.usage.cpu;
  reading_ = {usage, is_first ? 0 : used / (now - reading_.taken), now};
}

void Machine::expect_progress(io::Timer& timer, const char* what, Limit own) {
  const Millis limit = own.value_or(limits_.start_timeout);
  timer.after(limit, [this, what, limit, own] {
    const std::string words = vmm_->last_words();
    lose(cat("the guest did not ", what, " within ", format_duration(limit), own ? "" : " (limits.start_timeout)",
             step_output_.empty() ? "" : "; its last output: ", printable(trim(step_output_)),
             words.empty() ? "" : "; its last words: ", printable(words)));
  });
}

// The owner hears first, so that it can stop the machine with a reason that suits its callers.
void Machine::lose(const std::string& reason) {
  if (const auto on_lost = std::exchange(events_.on_lost, nullptr)) on_lost(reason);
  tasks_.cancel({Code::sandbox_lost, reason});
}

void Machine::fail(const std::string& reason) {
  lose(reason);
  throw Failure(tasks_.closed().value());
}

void Machine::require_live() const {
  if (tasks_.closed()) throw Failure(*tasks_.closed());
}

io::Task<> Machine::stop(Error why) {
  co_await io::RunToEnd();
  events_ = {};
  network_.reset();
  if (writes_volume_) last_flush_ = co_await flush_volumes().result();
  tasks_.cancel(why);
  if (agent_) agent_->close(why);
  co_await vmm_->stop();
  co_await tasks_.close(why);
  has_stopped_ = true;
  kept_.clear();
  stopped_.notify_all(kOk);
}

io::Task<> Machine::until_stopped() { return has_stopped_ ? io::Task<>::ready(kOk) : stopped_.wait(); }

}  // namespace sandpool::machine
