#include "machine/blocking_machine.h"

#include "core/ids.h"
#include "core/text.h"
#include "machine/disk_watch.h"
#include "protocol/ops/interaction.h"

namespace sandpool::machine {
namespace {

constexpr auto kLongestBoot = std::chrono::minutes(2);
/// So that a command's own timeout, which has more to say, comes first.
constexpr auto kGrace = std::chrono::seconds(30);
constexpr size_t kLastOutput = 2 * kKiB;

}  // namespace

std::string BlockingMachine::CommandResult::ending() const {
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

BlockingMachine::BlockingMachine(const MakeVmm& make_vmm, const std::string& folder, std::stop_token stop,
                                 supervisor::Supervisor* parent)
    : stop_(std::move(stop)),
      parent_folder_(parent_path(folder)),
      machine_(loop_, "sandpool", Limits{.start_timeout = kLongestBoot, .agent_timeout = kLongestStep},
               [&](vmm::Vmm::OnExit on_exit) {
                 return make_vmm({.loop = loop_, .launches = workers_, .supervisor = parent}, folder,
                                 std::move(on_exit));
               },
               {.on_lost = [this](const std::string& why) {
                 failure_ = {Code::template_failed, why};
               }}) {
  keep_watch();
}

BlockingMachine::BlockingMachine(const vmm::Backend& backend, const vmm::MachineSpec& spec, const std::string& folder,
                                 std::stop_token stop)
    : BlockingMachine(
          [&](vmm::Runtime runtime, const std::string& own, vmm::Vmm::OnExit on_exit) {
            return backend.boot(std::move(runtime), spec, own, std::move(on_exit));
          },
          folder, std::move(stop)) {}

BlockingMachine::BlockingMachine(const vmm::Snapshot& snapshot, const std::string& folder, std::stop_token stop)
    : BlockingMachine(std::bind_front(&vmm::Snapshot::restore, &snapshot), folder, std::move(stop)) {}

BlockingMachine::~BlockingMachine() {
  const io::Task<> stopped = machine_.stop({Code::cancelled, "the build has ended"});
  const io::Task<> disconnected = network_ ? network_->close() : stopped;
  bool unwound = false;  // a network's cancelled tasks end in the next turn
  loop_.post([&] { unwound = true; });
  loop_.run_until([&] { return unwound && stopped.done() && disconnected.done(); });
}

template <class T>
Result<io::ValueOf<T>> BlockingMachine::wait(const io::Task<T>& task, Millis limit) {
  io::Timer deadline(loop_);
  deadline.after(limit + kGrace, [&] {
    failure_ = {Code::timeout, "a step took more than " + format_duration(limit)};
  });
  loop_.run_until([&] { return task.done() || failure_; });
  if (failure_) task.cancel(*failure_);
  Result<io::ValueOf<T>> result = io::block_on(loop_, task);
  if (failure_) throw Failure(*failure_);
  return result;
}

void BlockingMachine::start(Memory memory, Millis limit) {
  wait(machine_.start({.memory = memory, .limit = kLongestBoot}), limit).value();
}

void BlockingMachine::run(const Script& script, Millis limit) { wait(machine_.run(script, limit), limit).value(); }

void BlockingMachine::sleep(Millis time) { wait(io::sleep(loop_, time)).value(); }

Result<protocol::Value> BlockingMachine::call(std::string_view op, protocol::Map arguments, OnOutput on_output,
                                              Millis limit) {
  return wait(machine_.agent()->ask(op, std::move(arguments), std::move(on_output)), limit);
}

BlockingMachine::CommandResult BlockingMachine::command(std::string_view op, protocol::Map arguments,
                                                        const OnOutput& on_output, Millis limit, bool data) {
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
  machine_.connect(network_ ? *network_ : network_.emplace(loop_, jail, ceiling), std::move(firewall));
}

// The agent asks for input once it has connected.
bool BlockingMachine::listens_on(uint64_t port) {
  channel::Agent& agent = *machine_.agent();
  const io::Promise<bool> connected(loop_);
  const channel::Agent::CallId id =
      agent.call("connect", protocol::to_map(protocol::Connect{port}),
                 {.on_done = [connected](const Result<protocol::Value>& /*a refusal*/) { connected.set(false); },
                  .on_output = [](std::string_view /*stream*/, const std::string& /*data*/) {},
                  .on_input_room = [connected] { connected.set(true); }});
  const bool listens = wait(connected.task()).value();
  agent.abandon(id);
  return listens;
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
  call("init", protocol::to_map(machine_.identity(new_sandbox_id())), {}, limit).value();
}

std::shared_ptr<vmm::ForkServer> BlockingMachine::become_server(Millis limit) {
  call_if_known("take_processes_back", limit);
  hold_still(limit);
  wait(machine_.pause(), limit).value();
  return machine_.vmm().become_server();
}

void BlockingMachine::save(const std::string& folder) {
  hold_still(kLongestStep);
  wait(machine_.save(folder)).value();
}

void BlockingMachine::keep_watch() {
  ticker_.after(Millis(100), [this] {
    if (stop_.stop_requested()) failure_ = {Code::cancelled, "the build was interrupted"};
    // Its guest would wait for room, but a build can simply be tried again.
    if (disk_space(parent_folder_).full)
      failure_ = {Code::no_space, cat("the host's disk is full at ", parent_folder_, "; free some space there")};
    keep_watch();
  });
}

}  // namespace sandpool::machine
