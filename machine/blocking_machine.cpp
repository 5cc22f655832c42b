#include "machine/blocking_machine.h"

#include "core/ids.h"
#include "core/text.h"
#include "machine/disk_watch.h"
#include "protocol/interaction.h"

namespace sandpool::machine {
namespace {

constexpr auto kLongestBoot = std::chrono::minutes(2);
/// So that a command's own timeout, which has more to say, comes first.
constexpr auto kGrace = std::chrono::seconds(30);
constexpr size_t kLastOutput = 2 * kKiB;

}  // namespace

std::string BlockingMachine::Ran::ending() const {
  std::vector<std::string> lines;
  for (const std::string_view line : split(trim(last_output), '\n')) lines.push_back(printable(trim(line)));
  const auto said = [&](std::string_view words) { return last_output.find(words) != std::string::npos; };
  return cat(status.timed_out    ? "reached its timeout"
             : status.oom_killed ? "ran out of memory"
                                 : cat("exited with code ", status.exit_code),
             trim(last_output).empty() ? ", and printed nothing" : ": ", join(lines, " | "),
             status.oom_killed                 ? "; raise memory"
             : said("No space left on device") ? "; raise disk"
             : said("failure in name resolution") || said("Could not resolve host")
                 ? "; if it needs that host, allow it with the key network"
             : said("/bin/sh: No such file or directory") ? "; with no shell, give the command as a list"
                                                          : "");
}

BlockingMachine::BlockingMachine(const Make& make, const std::string& folder, const images::BuildControl& control,
                                 Memory memory)
    : control_(control),
      parent_folder_(parent_path(folder)),
      sandbox_(loop_, "sandpool", Limits{.start_timeout = kLongestBoot, .agent_timeout = kLongestStep},
               [&](vmm::Vmm::Events events) {
                 return make({loop_, workers_}, std::move(events));
               },
               {.on_ready = step_done(), .on_lost = [this](const std::string& why) {
                  failure_ = {Code::template_failed, why};
                }}) {
  sandbox_.start(true, memory, {}, kLongestBoot);
  keep_watch();
}

BlockingMachine::BlockingMachine(const vmm::Backend& backend, const vmm::MachineSpec& spec, const std::string& folder,
                                 const images::BuildControl& control)
    : BlockingMachine([&](vmm::Runtime runtime,
                          vmm::Vmm::Events events) { return backend.boot(runtime, spec, folder, std::move(events)); },
                      folder, control) {}

BlockingMachine::BlockingMachine(const vmm::Snapshot& snapshot, const std::string& folder,
                                 const images::BuildControl& control)
    : BlockingMachine([&](vmm::Runtime runtime,
                          vmm::Vmm::Events events) { return snapshot.restore(runtime, folder, std::move(events)); },
                      folder, control) {}

BlockingMachine::BlockingMachine(const vmm::Snapshot& snapshot, const std::string& folder,
                                 const images::BuildControl& control, ToFork how)
    : BlockingMachine(
          [&](vmm::Runtime runtime, vmm::Vmm::Events events) {
            return snapshot.restore_to_fork(runtime, folder, std::move(events));
          },
          folder, control, how.runs_processes ? Memory::own : Memory::borrowed) {}

BlockingMachine::~BlockingMachine() {
  bool stopped = false;
  sandbox_.stop({Code::cancelled, "the build has ended"}, [&] { stopped = true; });
  loop_.run_until([&] { return stopped && (!networks_ || networks_->idle()); });
}

void BlockingMachine::wait(Millis limit) {
  io::Timer deadline(loop_);
  deadline.after(limit + kGrace, [&] {
    failure_ = {Code::timeout, "a step took more than " + format_duration(limit)};
  });
  loop_.run_until([this] { return done_ || failure_; });
  done_ = false;
  if (failure_) throw Failure(*failure_);
}

Result<protocol::Value> BlockingMachine::call(std::string_view op, protocol::Map arguments, const OnOutput& on_output,
                                              Millis limit) {
  channel::Agent& agent = *sandbox_.agent();
  const channel::Agent::CallId id = agent.next_id();
  const std::shared_ptr<void> abandon(nullptr, [&](void* /*none*/) { agent.abandon(id); });
  Result<protocol::Value> outcome = protocol::Value();
  const auto finish = [&](Result<protocol::Value> result) {
    outcome = std::move(result);
    done_ = true;
  };
  const auto take = [&](std::string_view stream, const std::string& data) {
    try {
      if (on_output && !failure_) on_output(stream, data);
      agent.consumed(id, data.size());
    } catch (const Failure& failure) {
      failure_ = failure.error();
    }
  };
  agent.call(op, std::move(arguments), {finish, take});
  wait(limit);
  return outcome;
}

BlockingMachine::Ran BlockingMachine::run(std::string_view op, protocol::Map arguments, const OnOutput& on_output,
                                          Millis limit, bool data) {
  std::string last;
  const auto keep = [&](std::string_view stream, std::string_view piece) {
    if (on_output) on_output(stream, piece);
    if (data && stream == "stdout") return;
    last += piece.substr(piece.size() - std::min(piece.size(), kLastOutput));
    last.erase(0, last.size() - std::min(last.size(), kLastOutput));
  };
  return {protocol::from_result<protocol::ExitStatus>(std::move(call(op, std::move(arguments), keep, limit).value())),
          last};
}

void BlockingMachine::connect(const jail::Jail& jail, const NetworkCeiling& ceiling,
                              network::Firewall::Settings firewall) {
  sandbox_.connect(networks_ ? *networks_ : networks_.emplace(loop_, jail, ceiling), std::move(firewall));
}

// The agent asks for input once it has connected.
bool BlockingMachine::listens_on(uint64_t port) {
  channel::Agent& agent = *sandbox_.agent();
  const channel::Agent::CallId id = agent.next_id();
  const std::shared_ptr<void> abandon(nullptr, [&](void* /*none*/) { agent.abandon(id); });
  bool connected = false;
  agent.call("connect", protocol::to_map(protocol::Connect{port}),
             {.on_done = [this](const Result<protocol::Value>& /*a refusal*/) { done_ = true; },
              .on_output = [](std::string_view /*stream*/, const std::string& /*data*/) {},
              .on_input_room = [&] { connected = done_ = true; }});
  wait();
  return connected;
}

void BlockingMachine::run_script(const TemplateConfig& settings, Machine::Script script, Millis limit, bool lenient) {
  sandbox_.run_script(settings, script, limit, step_done(), lenient);
  wait(limit);
}

void BlockingMachine::rehearse(const TemplateConfig& settings, const std::vector<std::string>& commands, bool afresh,
                               Millis limit) {
  sandbox_.rehearse(settings, commands, afresh, limit, step_done());
  wait(limit);
}

void BlockingMachine::run_after_copy(const AfterCopy& command, Millis limit) {
  sandbox_.run_after_copy(command, limit, step_done());
  wait(limit);
}

void BlockingMachine::rest(Millis time) {
  io::Timer timer(loop_);
  timer.after(time, step_done());
  wait();
}

// A boot from a saved disk, or a stored template, has the agent of its time.
void BlockingMachine::call_if_known(std::string_view op, Millis limit) {
  if (auto result = call(op, {}, {}, limit); !result.ok() && result.error().code != Code::unsupported) result.value();
}

void BlockingMachine::hold_still(Millis limit) {
  call("sync", {}, {}, limit).value();
  call_if_known("hold_processes", limit);
}

void BlockingMachine::rehearse_start(Millis limit) {
  hold_still(limit);
  call("init", protocol::to_map(sandbox_.identity(new_sandbox_id())), {}, limit).value();
}

std::shared_ptr<vmm::ForkServer> BlockingMachine::become_server(Millis limit) {
  call_if_known("take_processes_back", limit);
  hold_still(limit);
  sandbox_.pause().then([this](const Status& /*a failure loses the sandbox*/) { done_ = true; });
  wait(limit);
  return sandbox_.machine().become_server();
}

void BlockingMachine::save(const std::string& folder) {
  hold_still(kLongestStep);
  sandbox_.machine().save(folder, [this](const Status& status) {
    if (!status.ok()) failure_ = status.error();
    done_ = true;
  });
  wait();
}

void BlockingMachine::keep_watch() {
  ticker_.after(Millis(100), [this] {
    if (control_.cancelled) failure_ = {Code::cancelled, "the build was interrupted"};
    // Its guest would wait for room, but a build can simply be tried again.
    if (disk_space(parent_folder_).full)
      failure_ = {Code::no_space, cat("the host's disk is full at ", parent_folder_, "; free some space there")};
    keep_watch();
  });
}

}  // namespace sandpool::machine
