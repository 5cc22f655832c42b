#include "machine/machine.h"

#include "core/ids.h"
#include "core/text.h"
#include "protocol/interaction.h"

namespace sandpool::machine {
namespace {

using protocol::Value;

constexpr const char* kRehearseCode = "rehearse_code";
/// A fork reads its clock's setting about halfway through its first call.
constexpr Millis kClockTolerance{50};
constexpr size_t kEntropyBytes = 64;
constexpr size_t kQuotedOutput = 1 * kKiB;
/// A VMM that uses less than a core divided by this is not working.
constexpr int kIdleShare = 100;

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

protocol::Launch launch_of(const TemplateConfig& settings, protocol::Strings argv) {
  protocol::Launch launch;
  launch.argv = std::move(argv);
  launch.env = settings.env;
  launch.user = settings.user;
  if (!settings.cwd.empty()) launch.cwd = settings.cwd;
  return launch;
}

std::string title_of(const protocol::Strings& argv) {
  const bool script = argv.size() == 3 && argv[0] == "/bin/sh" && argv[1] == "-c";
  return quote(script ? std::string(trim(argv[2])) : join(argv, " "));
}

Machine::Machine(io::Loop& loop, std::string id, const Limits& limits, const MakeMachine& make_machine, Events events)
    : loop_(loop), id_(std::move(id)), limits_(limits), events_(std::move(events)), deadline_(loop) {
  machine_ =
      make_machine({.on_running = [this] { on_running(); }, .on_exit = [this](const std::string& why) { lose(why); }});
}

void Machine::start(bool batching, Memory memory, const std::optional<AfterCopy>& after_copy, Limit limit) {
  memory_ = memory;
  if (memory != Memory::own) after_copy_ = after_copy;
  batching_ = batching;
  machine_->start();
  expect_progress("start", limit);
}

protocol::guest::Init Machine::identity(const std::string& name) const {
  return {name, {random_bytes(kEntropyBytes)}, wall_clock_ns(), batching_, agent_->has_lane()};
}

void Machine::on_running() {
  agent_ = std::make_shared<channel::Agent>(
      loop_,
      channel::Agent::Events{.connect = [this](auto done) { machine_->connect(std::move(done)); },
                             .on_lost = [this](const std::string& why) { lose(why); },
                             .may_be_held_up = events_.disk_is_full,
                             .may_go_unanswered = machine_->cuts_channel(),
                             .starts_idle = machine_->is_fork()},
      batching_, machine_->take_lane());
  if (memory_ == Memory::rolled_back) try_call("rolled_back", {});  // an older agent does not know it
  if (memory_ == Memory::borrowed) try_call("set_processes_aside", {});
  require("init", protocol::to_map(identity(id_)), [this, sent = Clock::now()] {
    deadline_.cancel();
    try {
      machine_->confirm();
    } catch (const Failure& failure) {
      return lose(failure.what());
    }
    agent_->expect_heartbeat(limits_.agent_timeout);
    // If the guest was slow to read that, its time was stale. Calls run in order: nobody need wait for this.
    if (!machine_->is_fork() || elapsed(sent) > kClockTolerance)
      require("set_clock", protocol::to_map(protocol::guest::SetClock{wall_clock_ns()}), [] {});
    const auto report_ready = [this] {
      if (const io::Task ready = events_.on_ready) ready();
    };
    after_copy_ ? run_after_copy(*after_copy_, {}, report_ready) : report_ready();
  });
}

void Machine::call(const std::string& op, protocol::Map arguments, channel::Agent::Handler handler) {
  try {
    agent_->call(op, std::move(arguments), std::move(handler));
  } catch (const Failure& failure) {
    deadline_.after(Millis(0), [this, reason = failure.error().message] { lose(reason); });
  }
}

void Machine::require(const std::string& op, protocol::Map arguments, io::Task done) {
  call(op, std::move(arguments), {.on_done = [this, done = std::move(done)](const Result<Value>& result) {
         if (!result.ok()) return lose(result.error().message);
         done();
       }});
}

void Machine::run_script(const TemplateConfig& settings, Script script, Limit limit, io::Task done, bool lenient) {
  lenient_ = lenient;
  expect_progress("finish its set-up commands", limit);
  script_.clear();
  script_key_ = script == Script::warmup ? "warmup" : "prime";
  for (const std::string& text : script == Script::warmup ? settings.warmup : settings.prime)
    script_.push_back({"exec", {"/bin/sh", "-c", text}});
  if (settings.python) {
    for (const std::string& text : script == Script::warmup ? std::vector{*settings.python} : settings.python_prime)
      script_.push_back({"run_code", {text}});
  }
  run_next(launch_of(settings, {}), std::move(done));
}

void Machine::rehearse(const TemplateConfig& settings, const std::vector<std::string>& commands, bool afresh,
                       Limit limit, io::Task done) {
  lenient_ = true;
  expect_progress("finish its set-up commands", limit);
  script_.clear();
  for (const std::string& text : commands) script_.push_back({"exec", {"/bin/sh", "-c", text}});
  // A standby would be out of date in each copy that has run its `after_copy`.
  if (settings.python ? !settings.python_prime.empty() : !settings.after_copy)
    script_.push_back({settings.python ? "run_code" : kRehearseCode, {"print(1)"}, afresh && !settings.python});
  run_next(launch_of(settings, {}), std::move(done));
}

// Without its rehearsal, the commands before it would have outdated the standby.
void Machine::cut_script_short() {
  std::erase_if(script_, [](const Step& step) { return step.op != kRehearseCode; });
}

void Machine::run_after_copy(const AfterCopy& command, Limit limit, io::Task done) {
  lenient_ = false;
  expect_progress("finish its after_copy command", limit);
  script_key_ = "after_copy";
  script_ = {{"exec", command.argv}};
  run_next(launch_of({.env = command.env, .cwd = command.cwd, .user = command.user}, {}), std::move(done));
}

void Machine::run_next(protocol::Launch launch, io::Task done) {
  script_output_.clear();
  if (script_.empty()) {
    return require("set_clock", protocol::to_map(protocol::guest::SetClock{wall_clock_ns()}),
                   [this, done = std::move(done)] {
                     deadline_.cancel();
                     done();
                   });
  }
  const Step step = script_.front();
  launch.argv = step.argv;
  script_.erase(script_.begin());
  const channel::Agent::CallId id = agent_->next_id();
  const bool python = step.op != "exec";
  protocol::RunCode code{launch, step.argv[0], launch.env};
  code.reset = step.reset;
  call(step.op, python ? protocol::to_map(std::move(code)) : protocol::to_map(launch),
       {.on_done =
            [=, this](Result<Value> result) {
              if (lenient_ && events_.on_lost) return run_next(launch, done);
              const std::string fault = fault_in(result, python, script_output_);
              if (fault.empty()) return run_next(launch, done);
              lose(cat(python ? "the code " : cat("the ", script_key_, " command "), title_of(step.argv), " ", fault));
            },
        .on_output =
            [this, id](std::string_view /*stream*/, const std::string& data) {
              script_output_ += data;
              script_output_.erase(0, script_output_.size() - std::min(script_output_.size(), kQuotedOutput));
              agent_->consumed(id, data.size());
            }});
}

void Machine::try_call(const std::string& op, protocol::Map arguments, channel::Agent::Handler handler) {
  try {
    agent_->call(op, std::move(arguments), std::move(handler));
  } catch (const Failure&) {
    // Its tenant has filled the agent with calls.
  }
}

void Machine::connect(network::HostNetwork& networks, network::Firewall::Settings firewall) {
  gateway_.reset();
  if (!firewall.rules.empty()) gateway_.emplace(networks, agent_, std::move(firewall));
  had_network_ = had_network_ || gateway_;
}

io::Future<> Machine::insert_workspace(io::Workers& workers, const std::string& image) {
  const io::Promise<> inserted(loop_);
  expect_progress("take its workspace", kLongestFreeze);
  const auto done = inserted.callback();
  fail_change_ = done;
  machine_->insert_workspace(workers, image, [this, done](const Status& status) {
    deadline_.cancel();
    done(status);
  });
  return inserted.future();
}

io::Future<Value> Machine::ask(const char* op, Millis limit) {
  const io::Promise<Value> answered(loop_);
  const auto done = answered.callback();
  io::Timer patience(loop_);
  patience.after(limit, [done, limit] {
    done(Error{Code::timeout, "the guest did not answer within " + format_duration(limit)});
  });
  agent_->call(op, {}, {.on_done = done});
  co_return co_await answered.future();
}

io::Future<> Machine::prepare(const char* op) {
  try {
    co_await ask(op, kLongestSync);
  } catch (const Failure&) {
    // It is only a courtesy.
  }
  co_return kOk;
}

// A guest that is paused must run for this, but its processes stay held.
io::Future<> Machine::unplug() {
  const std::weak_ptr<void> alive = lifetime_.watch();
  const auto require_alive = [&] {
    if (alive.expired() || !events_.on_lost) throw Failure(Code::sandbox_lost, "the sandbox has ended");
  };
  const bool was_paused = paused_;
  if (was_paused) co_await set_running();
  require_alive();
  Result<Value> answer = Value();
  try {
    answer = co_await ask("unplug", protocol::guest::kLongestUnplug + kLongestSync);
  } catch (const Failure& failure) {
    answer = Error{failure.error().code, cat("the sandbox was not saved, as its back end must first reset its "
                                             "connections: ",
                                             failure.what(), "; close them, and try again")};
  }
  require_alive();
  if (was_paused) co_await pause();
  require_alive();
  save_needs_trial_ = protocol::from_result<protocol::guest::Unplugged>(std::move(answer.value())).has_datagram_sockets;
  unplugged_ = true;
  co_return kOk;
}

// The agent answers nothing else while it looks through a large process.
io::Future<> Machine::hold() {
  const io::Promise<> held(loop_);
  const auto done = held.callback();
  const auto fail = [this, done](const Error& error) {
    if (events_.on_lost) {
      agent_->expect_heartbeat(limits_.agent_timeout);
      try_call("set_clock", protocol::to_map(protocol::guest::SetClock{wall_clock_ns()}));
    }
    done(error);
  };
  const auto on_answer = [this, done, fail](const Result<Value>& result) {
    deadline_.cancel();
    // An older agent cannot do it.
    result.ok() || result.error().code == Code::unsupported ? done(kOk) : fail(result.error());
  };
  const channel::Agent::CallId id = agent_->call("hold_processes", {}, {.on_done = on_answer});
  agent_->stop_heartbeat();
  deadline_.after(limits_.start_timeout, [this, id, fail, before = machine_->gauge()().cpu] {
    if (machine_->gauge()().cpu == before && !(events_.disk_is_full && events_.disk_is_full()))
      return lose("the guest did not run at all for " + format_duration(limits_.start_timeout));
    agent_->abandon(id);
    fail({Code::timeout, cat("the guest did not get its processes ready to be saved within ",
                             format_duration(limits_.start_timeout), "; try again, or raise limits.start_timeout")});
  });
  return held.future();
}

io::Future<> Machine::pause() {
  const io::Promise<> paused(loop_);
  agent_->stop_heartbeat();
  expect_progress("pause", {});
  const auto done = paused.callback();
  fail_change_ = done;
  machine_->pause([this, done] {
    paused_ = true;
    deadline_.cancel();
    done(kOk);
  });
  return paused.future();
}

io::Future<> Machine::set_running(io::Task then) {
  const io::Promise<> resumed(loop_);
  expect_progress("resume", {});
  const auto done = resumed.callback();
  fail_change_ = done;
  machine_->resume([this, done, then = std::move(then)] {
    deadline_.cancel();
    paused_ = false;
    if (machine_->cuts_channel()) agent_->reconnect();
    if (then) then();
    done(kOk);
  });
  return resumed.future();
}

io::Future<> Machine::resume() {
  return set_running([this] {
    unplugged_ = false;
    agent_->expect_heartbeat(limits_.agent_timeout);
    try_call("set_clock", protocol::to_map(protocol::guest::SetClock{wall_clock_ns()}));
  });
}

// A write that has begun ends as soon as the guest reads on, and one that is paused never does.
io::Future<> Machine::quieten_channel() {
  const std::shared_ptr<channel::Agent> agent = agent_;
  io::Loop& loop = loop_;
  agent->set_quiet(true);
  const TimePoint deadline = Clock::now() + (paused_ ? Millis(0) : kLongestSync);
  while (agent->writing() && Clock::now() < deadline) co_await io::sleep(loop, Millis(1));
  co_return kOk;
}

io::Future<store::PartReader> Machine::freeze() {
  if (had_network_ && !machine_->saves_network() && !unplugged_) co_await unplug();
  agent_->stop_heartbeat();
  if (machine_->needs_quiet_channel()) {
    const std::weak_ptr<void> alive = lifetime_.watch();
    co_await quieten_channel();
    if (alive.expired() || !events_.on_lost) throw Failure(Code::sandbox_lost, "the sandbox has ended");
  }
  const io::Promise<store::PartReader> frozen(loop_);
  expect_work(Clock::now());
  const auto done = frozen.callback();
  fail_change_ = done;
  machine_->freeze([this, done](Result<store::PartReader> reader) {
    deadline_.cancel();
    agent_->set_quiet(false);
    done(std::move(reader));
  });
  co_return co_await frozen.future();
}

void Machine::expect_progress(const char* what, Limit own) {
  const Millis limit = own.value_or(limits_.start_timeout);
  deadline_.after(limit, [this, what, limit, own] {
    const std::string words = machine_->last_words();
    lose(cat("the guest did not ", what, " within ", format_duration(limit), own ? "" : " (limits.start_timeout)",
             script_output_.empty() ? "" : "; its last output: ", printable(trim(script_output_)),
             words.empty() ? "" : "; its last words: ", printable(words)));
  });
}

// A large machine may rightly take minutes, so it is its use of the CPU that tells a slow VMM from one that hangs.
void Machine::expect_work(TimePoint since) {
  deadline_.after(limits_.start_timeout, [this, since, before = machine_->gauge()().cpu] {
    const bool works = machine_->gauge()().cpu - before >= limits_.start_timeout / kIdleShare;
    if (works && elapsed(since) < kLongestFreeze) return expect_work(since);
    lose(cat("the guest did not get saved within ", format_duration(elapsed(since))));
  });
}

void Machine::lose(const std::string& reason) {
  if (const auto on_lost = std::exchange(events_, {}).on_lost) on_lost(reason);
}

void Machine::stop(const Error& why, io::Task done) {
  events_ = {};
  deadline_.cancel();
  if (fail_change_) fail_change_(why);
  gateway_.reset();
  if (agent_) agent_->close(why);
  machine_->stop(std::move(done));
}

}  // namespace sandpool::machine
