// A machine and its agent, from launch until the guest has an identity of its own, and on to its end.
#pragma once

#include "io/task.h"
#include "network/guest_network.h"
#include "vmm/vmm.h"

namespace sandpool::machine {

/// With the template's variables, user and folder.
protocol::Launch launch_of(const TemplateConfig& settings, protocol::Strings argv);

/// A command as a user wrote it, for messages.
std::string title_of(const protocol::Strings& argv);

/// What a machine's memory is to the sandbox that starts with it.
enum class Memory {
  copied,       ///< From a template, a checkpoint or another sandbox.
  rolled_back,  ///< A copy too, for a sandbox that keeps its name.
  own,          ///< It wakes, or was booted from a disk.
  borrowed,     ///< A fork server's, whose processes are to run only in its clones.
};

class Machine {
 public:
  static constexpr Millis kLongestSync{5000};
  static constexpr Millis kLongestFreeze = std::chrono::minutes(10);

  using MakeMachine = std::function<std::unique_ptr<vmm::Vmm>(vmm::Vmm::Events)>;

  /// Neither is called after `stop`.
  struct Events {
    /// The guest has fresh randomness, the right time and its name, and has run its `after_copy`.
    io::Task on_ready;
    /// At most once. The owner should then stop the sandbox.
    std::function<void(std::string)> on_lost;
    /// Whether the host's disk is full, which may hold the agent up for any time. Optional.
    std::function<bool()> disk_is_full;
  };

  /// Its VMM gets ready, and then waits for `start`.
  Machine(io::Loop& loop, std::string id, const Limits& limits, const MakeMachine& make_machine, Events events);
  /// How long a step may take. With none, that is `limits.start_timeout`, and errors name that key.
  using Limit = std::optional<Millis>;
  /// `after_copy`, which only a copy runs, has `limits.start_timeout` to itself.
  void start(bool batching = true, Memory memory = Memory::own, const std::optional<AfterCopy>& after_copy = {},
             Limit limit = {});

  const std::string& id() const { return id_; }
  /// Null until the sandbox is ready. It may be kept longer than the sandbox; its calls then fail.
  const std::shared_ptr<channel::Agent>& agent() const { return agent_; }
  /// What its guest is told when it starts.
  protocol::guest::Init identity(const std::string& name) const;
  vmm::Vmm& machine() { return *machine_; }

  enum class Script { warmup, prime };
  /// Runs a template's shell commands and then its Python. The sandbox is lost if one fails, unless it is `lenient`.
  void run_script(const TemplateConfig& settings, Script script, Limit limit, io::Task done, bool lenient = false);
  /// The commands that a fork runs before it is warm, or its server before it is forked, and then a rehearsal for
  /// `run_code` that leaves an interpreter standing by. Any of them may fail. `afresh` replaces an earlier standby.
  void rehearse(const TemplateConfig& settings, const std::vector<std::string>& commands, bool afresh, Limit limit,
                io::Task done);
  /// The sandbox is lost if it fails.
  void run_after_copy(const AfterCopy& command, Limit limit, io::Task done);
  /// The script ends after the command that it is running.
  void cut_script_short();
  /// A call that must succeed, or the sandbox is lost.
  void require(const std::string& op, protocol::Map arguments, io::Task done);

  /// In place of any that it had. With no rules it has no network.
  void connect(network::HostNetwork& networks, network::Firewall::Settings firewall);
  /// Since the last call.
  bool used_network() { return gateway_ && gateway_->take_activity(); }

  // For a clone that is ready, one at a time. Each fails, with the reason, if the sandbox is stopped first.
  /// Asks the guest to write its files to its disk, and waits for that up to `kLongestSync`.
  io::Future<> sync() { return prepare("sync"); }
  /// Likewise, and its commands stop until `resume`. It should come before a `pause`.
  io::Future<> rest() { return prepare("rest"); }
  /// Its processes stop, and their random generators reseed when they go on: after `resume`, or in a copy once that has
  /// fresh randomness. Calls wait until then too. It must come last before a `pause` or a `freeze`.
  io::Future<> hold();
  io::Future<> pause();
  /// See `Machine::insert_workspace`.
  io::Future<> insert_workspace(io::Workers& workers, const std::string& image);
  /// The guest gets the right time before any later call.
  io::Future<> resume();
  /// See `Machine::freeze`. The sandbox is lost if its VMM does no work on that for `limits.start_timeout`.
  io::Future<store::PartReader> freeze();
  /// After a `freeze`: whether the guest may have had something that its back end saves but cannot restore.
  bool save_needs_trial() const { return save_needs_trial_; }

  /// Fails open calls with `why`.
  void stop(const Error& why, io::Task done);

 private:
  void on_running();
  io::Future<protocol::Value> ask(const char* op, Millis limit);
  io::Future<> set_running(io::Task then = {});
  io::Future<> unplug();
  io::Future<> prepare(const char* op);
  io::Future<> quieten_channel();
  void run_next(protocol::Launch launch, io::Task done);
  void call(const std::string& op, protocol::Map arguments, channel::Agent::Handler handler);
  void expect_progress(const char* what, Limit own);
  void expect_work(TimePoint since);
  /// A call that the sandbox can do without.
  void try_call(const std::string& op, protocol::Map arguments, channel::Agent::Handler handler = {});
  void lose(const std::string& reason);

  io::Loop& loop_;
  std::string id_;
  Limits limits_;
  Events events_;
  bool batching_ = true;
  Memory memory_ = Memory::own;
  std::optional<AfterCopy> after_copy_;
  bool lenient_ = false;
  bool paused_ = false;
  struct Step {
    std::string op;
    protocol::Strings argv;  ///< For Python, only the code.
    bool reset = false;
  };
  std::vector<Step> script_;
  std::string_view script_key_;
  std::string script_output_;  ///< The end of what the running step has written.
  io::Timer deadline_;
  std::function<void(Error)> fail_change_;  ///< Of the latest pause, resume or freeze.
  std::unique_ptr<vmm::Vmm> machine_;
  std::shared_ptr<channel::Agent> agent_;
  std::optional<network::GuestNetwork> gateway_;
  /// The guest has taken its interface down until it is resumed.
  bool unplugged_ = false;
  bool had_network_ = false;
  bool save_needs_trial_ = false;
  Lifetime lifetime_;
};

}  // namespace sandpool::machine
