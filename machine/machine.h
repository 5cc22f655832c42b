// One guest: its VMM, the link to its agent and its network, from its launch to its end.
#pragma once

#include "io/gate.h"
#include "machine/origin.h"
#include "machine/scripts.h"
#include "network/guest_network.h"

namespace sandpool::machine {

/// What a machine's memory is to the sandbox that starts with it.
enum class Memory {
  copied,       ///< From a template, a checkpoint or another sandbox.
  rolled_back,  ///< A copy too, for a sandbox that keeps its name.
  own,          ///< It wakes, or was booted from a disk.
  borrowed,     ///< A fork server's, whose processes are to run only in its clones.
};

/// A machine is lost when its VMM ends, its agent breaks the rules, or a step fails that it cannot do without. Once it
/// is lost or stopped, each of its tasks fails with the reason, whether that has begun already or begins later.
class Machine {
 public:
  static constexpr Millis kLongestSync{5000};
  static constexpr Millis kLongestFlush = std::chrono::minutes(2);
  static constexpr Millis kLongestFreeze = std::chrono::minutes(10);

  using MakeVmm = std::function<std::unique_ptr<vmm::Vmm>(vmm::Vmm::OnExit)>;
  /// How long a step may take. With none, that is `limits.start_timeout`, and errors name that key.
  using Limit = std::optional<Millis>;

  struct Events {
    /// At most once, and not after `stop`. The owner should then stop the machine.
    std::function<void(std::string)> on_lost;
    /// Whether the host's disk is full, which may hold the agent up for any time. Optional.
    std::function<bool()> disk_is_full;
  };

  struct StartOptions {
    bool batching = true;
    Memory memory = Memory::own;
    /// Only a copy runs it. It has `limits.start_timeout` to itself.
    std::optional<AfterCopy> after_copy;
    Limit limit;
    /// The agent takes calls by then, but the guest's processes are still held. It must have its own time limit.
    std::function<io::Task<>()> before_processes;
  };

  /// What the last daemon knew of a machine that has outlived it.
  struct Past {
    bool batching = true;
    bool paused = false;
    bool had_network = false;
    store::Pin workspace;
    network::SurvivingHelpers network_helpers;  ///< For `connect`.
  };

  /// What it used of the host when that was last measured.
  struct Reading {
    io::Usage usage;
    double cores = 0;  ///< Since the reading before.
    TimePoint taken = Clock::now();
  };

  /// Its VMM gets ready, and then waits for `start`. `name` will be the guest's host name.
  Machine(io::Loop& loop, std::string name, const Limits& limits, const MakeVmm& make_vmm, Events events,
          std::shared_ptr<const Origin> origin = nullptr);

  /// Ends when the guest has fresh randomness, the right time and its name, and has run its `after_copy`.
  io::Task<> start(StartOptions options);
  /// In place of `start`, for a VMM that was taken over. The guest ends up running or paused, as the past says. Its
  /// commands become background processes.
  io::Task<> rejoin(Past past);
  /// Fails its tasks and its agent's calls with `why`. It may be destroyed once this has ended.
  io::Task<> stop(Error why);
  /// Never fails.
  io::Task<> until_stopped();
  /// Throws the reason if it is lost or stopped.
  void require_live() const;

  const std::string& name() const { return name_; }
  const std::shared_ptr<const Origin>& origin() const { return origin_; }
  vmm::Vmm& vmm() { return *vmm_; }
  /// Null until its guest runs. It may be kept longer than the machine; its calls then fail.
  const std::shared_ptr<channel::Agent>& agent() const { return agent_; }
  /// What its guest is told when it starts.
  protocol::guest::Init identity(const std::string& name) const;

  const Reading& reading() const { return reading_; }
  void note_usage(const io::Usage& usage);
  /// Measures it now, and counts its CPU from here.
  void reset_reading() { reading_ = {vmm_->gauge()()}; }

  /// The machine is lost if a step fails that may not.
  io::Task<> run(Script script, Limit limit = {});
  /// The script leaves out its optional steps, after the one that it is running.
  void cut_script_short() { script_is_cut_ = true; }

  /// In place of any that it had. With no rules it has no network.
  void connect(network::HostNetwork& host, network::Firewall::Settings firewall,
               network::HelperSupervision supervision = {}, network::SurvivingHelpers survived = {});
  /// Since the last call.
  bool used_network() { return network_ && network_->take_activity(); }

  /// Puts the file `image` of that entry behind the guest's workspace disk. See `Vmm::insert_workspace`.
  io::Task<> insert_workspace(io::Workers& workers, store::Pin entry, std::string image);
  /// One that was inserted, and that its origin therefore lacks.
  const store::Pin& workspace() const { return workspace_; }

  /// See `Vmm::insert_volume`.
  io::Task<> insert_volume(io::Workers& workers, vmm::VolumeFile volume);
  /// Whether `stop` first has the guest write its volumes out.
  void set_writes_volume(bool writes) { writes_volume_ = writes; }
  bool writes_volume() const { return writes_volume_; }
  /// It lets go of that once it has stopped.
  void keep(std::shared_ptr<void> thing) { kept_.push_back(std::move(thing)); }
  /// Writes its volumes out now, if it is running. Its commands stop until `resume`.
  io::Task<> flush_volumes();
  /// How that went at its `stop`.
  const Status& last_flush() const { return last_flush_; }

  /// Gives the guest another size than the one that it has `now`, within its hardware.
  io::Task<> resize(Size size, Size now);
  /// Its readings have its disk too, from now on.
  void measure_disk() { measures_disk_ = true; }
  vmm::Vmm::Gauge gauge() const;

  // The rest is in pausing.cpp. They run one at a time.
  /// Asks the guest to write its files to its disk, and waits for that up to `kLongestSync`.
  io::Task<> sync() { return ask_if_able("sync"); }
  /// Likewise, and its commands stop until `resume`. It should come before a `pause`.
  io::Task<> rest() { return ask_if_able("rest"); }
  /// Its processes stop, and their random generators reseed when they go on: after `resume`, or in a copy once that has
  /// fresh randomness. Calls wait until then too. It must come last before a `pause` or a `freeze`.
  io::Task<> hold_processes();
  io::Task<> pause();
  /// The guest gets the right time before any later call.
  io::Task<> resume();
  /// See `Vmm::freeze`. The machine is lost if its VMM does no work on that for `limits.start_timeout`.
  io::Task<store::PartReader> freeze();
  /// After a `freeze`: whether the guest may have had something that its back end saves but cannot restore.
  bool save_needs_trial() const { return save_needs_trial_; }
  /// See `Vmm::save`.
  io::Task<> save(std::string folder);

 private:
  void open_channel(bool is_idle);
  io::Task<> greet_agent(Memory memory);
  io::Task<> run_step(const Script& script, const Script::Step& step);
  io::Task<> set_clock();
  /// A call that the machine can do without.
  void try_call(const char* op, protocol::Map arguments = {});
  /// The machine is lost if the step fails.
  template <class T>
  io::Task<> or_lose(io::Task<T> step) {
    const auto outcome = co_await step.result();
    if (!outcome.ok()) fail(outcome.error().message);
  }
  /// The machine is lost if the timer is still there after the limit.
  void expect_progress(io::Timer& timer, const char* what, Limit own = {});
  void lose(const std::string& reason);
  /// Loses it, and throws.
  [[noreturn]] void fail(const std::string& reason);

  io::Task<protocol::Value> ask(const char* op, Millis limit);
  io::Task<> ask_if_able(const char* op);
  io::Task<> set_running();
  io::Task<> unplug();
  void expect_work(io::Timer& timer, const char* what, TimePoint since);
  void release_processes();

  io::Loop& loop_;
  std::string name_;
  Limits limits_;
  Events events_;
  std::shared_ptr<const Origin> origin_;
  store::Pin workspace_;
  Reading reading_;
  bool batching_ = true;
  bool paused_ = false;
  bool script_is_cut_ = false;
  bool writes_volume_ = false;
  bool measures_disk_ = false;
  bool has_stopped_ = false;
  Status last_flush_ = kOk;
  io::Condition<> stopped_{loop_};
  std::vector<std::shared_ptr<void>> kept_;
  std::string step_output_;  ///< The end of what a script's running step has written.
  std::unique_ptr<vmm::Vmm> vmm_;
  std::shared_ptr<channel::Agent> agent_;
  std::optional<network::GuestNetwork> network_;
  /// The guest has taken its interface down until it is resumed.
  bool unplugged_ = false;
  bool had_network_ = false;
  bool save_needs_trial_ = false;
  io::Gate tasks_;
};

/// The argument of `set_clock`, for now.
protocol::Map clock_setting();

}  // namespace sandpool::machine
