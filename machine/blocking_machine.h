// A machine that a build drives one step at a time. All of it blocks, on a loop of its own, and throws Failure.
#pragma once

#include "images/cache.h"
#include "machine/machine.h"

namespace sandpool::machine {

class BlockingMachine {
 public:
  static constexpr Millis kLongestStep = std::chrono::minutes(10);

  using Make = std::function<std::unique_ptr<vmm::Vmm>(vmm::Runtime, vmm::Vmm::Events)>;
  using OnOutput = std::function<void(std::string_view stream, std::string_view data)>;

  struct Ran {
    protocol::ExitStatus status;
    std::string last_output;

    /// "exited with code 3: its last words"
    std::string ending() const;
  };

  /// The guest is ready after the first `wait`. `folder` must not exist.
  BlockingMachine(const vmm::Backend& backend, const vmm::MachineSpec& spec, const std::string& folder,
                  const images::BuildControl& control);
  BlockingMachine(const vmm::Snapshot& snapshot, const std::string& folder, const images::BuildControl& control);
  struct ToFork {
    /// Whether the snapshot's processes run meanwhile.
    bool runs_processes = false;
  };
  BlockingMachine(const vmm::Snapshot& snapshot, const std::string& folder, const images::BuildControl& control,
                  ToFork how);
  BlockingMachine(const BlockingMachine&) = delete;
  BlockingMachine& operator=(const BlockingMachine&) = delete;
  ~BlockingMachine();

  void wait(Millis limit = kLongestStep);
  /// The result holds the agent's own refusal. An exception of `on_output` ends the build.
  Result<protocol::Value> call(std::string_view op, protocol::Map arguments, const OnOutput& on_output = {},
                               Millis limit = kLongestStep);
  /// An `exec`, or the `wait` for a background process. Only a command's stderr is kept if its stdout is `data`.
  Ran run(std::string_view op, protocol::Map arguments, const OnOutput& on_output = {}, Millis limit = kLongestStep,
          bool data = false);
  /// The guest has this network, and no other, from now on.
  void connect(const jail::Jail& jail, const NetworkCeiling& ceiling, network::Firewall::Settings firewall);
  bool listens_on(uint64_t port);
  void run_script(const TemplateConfig& settings, Machine::Script script, Millis limit = kLongestStep,
                  bool lenient = false);
  void rehearse(const TemplateConfig& settings, const std::vector<std::string>& commands, bool afresh, Millis limit);
  void run_after_copy(const AfterCopy& command, Millis limit);
  void rest(Millis time);
  void save(const std::string& folder);
  /// Takes the guest through what a copy of it does first.
  void rehearse_start(Millis limit);
  /// For one that was made with `ToFork`.
  std::shared_ptr<vmm::ForkServer> become_server(Millis limit);

 private:
  BlockingMachine(const Make& make, const std::string& folder, const images::BuildControl& control,
                  Memory memory = Memory::own);

  io::Task step_done() {
    return [this] { done_ = true; };
  }
  void call_if_known(std::string_view op, Millis limit);
  void hold_still(Millis limit);
  void keep_watch();

  const images::BuildControl& control_;
  std::string parent_folder_;
  bool done_ = false;
  std::optional<Error> failure_;
  io::Loop loop_;
  io::Workers workers_{loop_, 1};
  io::Timer ticker_{loop_};
  std::optional<network::HostNetwork> networks_;
  Machine sandbox_;
};

}  // namespace sandpool::machine
