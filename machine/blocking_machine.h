// A machine for a worker that builds something. It has a loop of its own, and each call blocks and throws Failure.
#pragma once

#include "machine/machine.h"

namespace sandpool::machine {

class BlockingMachine {
 public:
  static constexpr Millis kLongestStep = std::chrono::minutes(10);

  using MakeVmm = std::function<std::unique_ptr<vmm::Vmm>(vmm::Runtime, const std::string& folder, vmm::Vmm::OnExit)>;
  using OnOutput = channel::Agent::OnOutput;

  struct CommandResult {
    protocol::ExitStatus status;
    std::string last_output;

    /// "exited with code 3: its last words"
    std::string ending() const;
  };

  // `folder` must not exist. Once a stop is requested, the next call throws `cancelled`.
  BlockingMachine(const MakeVmm& make_vmm, const std::string& folder, std::stop_token stop,
                  supervisor::Supervisor* parent = nullptr);
  /// Boots a guest.
  BlockingMachine(const vmm::Backend& backend, const vmm::MachineSpec& spec, const std::string& folder,
                  std::stop_token stop);
  /// Restores one.
  BlockingMachine(const vmm::Snapshot& snapshot, const std::string& folder, std::stop_token stop);
  BlockingMachine(const BlockingMachine&) = delete;
  BlockingMachine& operator=(const BlockingMachine&) = delete;
  ~BlockingMachine();

  void start(Memory memory = Memory::own, Millis limit = kLongestStep);
  void run(const Script& script, Millis limit = kLongestStep);
  /// The result holds the agent's own refusal, or a Failure that `on_output` threw.
  Result<protocol::Value> call(std::string_view op, protocol::Map arguments = {}, OnOutput on_output = {},
                               Millis limit = kLongestStep);
  /// An `exec`, or the `wait` for a background process. Only a command's stderr is kept if its stdout is `data`.
  CommandResult command(std::string_view op, protocol::Map arguments, const OnOutput& on_output = {},
                        Millis limit = kLongestStep, bool data = false);
  /// The guest has this network, and no other, from now on.
  void connect(const jail::Jail& jail, const NetworkCeiling& ceiling, network::Firewall::Settings firewall);
  bool listens_on(uint64_t port);
  void sleep(Millis time);
  void save(const std::string& folder);
  /// Takes the guest through what a copy of it does first.
  void rehearse_start(Millis limit);
  /// For one whose VMM is from `Snapshot::restore_to_fork`.
  std::shared_ptr<vmm::ForkServer> become_server(Millis limit);

 private:
  /// Throws if the machine is lost or the build is to end. The task's own failure is in the result.
  template <class T>
  Result<io::ValueOf<T>> wait(const io::Task<T>& task, Millis limit = kLongestStep);
  void call_if_known(std::string_view op, Millis limit);
  void hold_still(Millis limit);
  void keep_watch();

  std::stop_token stop_;
  std::string parent_folder_;
  std::optional<Error> failure_;
  io::Loop loop_;
  io::Workers workers_{loop_, 1};
  io::Timer ticker_{loop_};
  std::optional<network::HostNetwork> network_;
  Machine machine_;
};

}  // namespace sandpool::machine
