// Turns the instructions of one stage into its steps and settings. Everything here throws Failure.
#pragma once

#include <set>

#include "images/dockerfile/planner.h"
#include "images/dockerfile/words.h"

namespace sandpool::images::dockerfile {

/// The arguments of a build, and which of them its Dockerfile has declared.
class Arguments {
 public:
  explicit Arguments(const protocol::StringMap& given) : given_(given) {}

  /// Carries out an ARG. One with no value of its own takes that in `outer`.
  void declare(const Instruction& instruction, const Expander& expand, const protocol::StringMap& outer,
               protocol::StringMap& declared);
  /// Those that name proxies, which need no ARG.
  protocol::StringMap proxies() const;
  protocol::Strings unused() const;

 private:
  const protocol::StringMap& given_;
  std::set<std::string> used_;
};

class StagePlanner {
 public:
  struct Surroundings {
    char escape;
    Arguments& arguments;
    const protocol::StringMap& global_arguments;
    /// The place in the plan of the stage or image with that name. It may be added now.
    std::function<size_t(const std::string& name)> find_stage;
    std::function<size_t(Stage)> add_stage;
  };

  /// What a stage passes on to one that starts from it.
  struct State {
    ImageSettings settings;
    protocol::StringMap arguments;
    bool has_health_check = false;
  };

  StagePlanner(const Surroundings& surroundings, State start) : around_(surroundings), state_(std::move(start)) {}

  void take(const Instruction& instruction);
  const State& state() const { return state_; }
  std::vector<Step> take_steps() { return std::exchange(steps_, {}); }

 private:
  std::string expand(std::string_view word) const { return Expander{variables_, around_.escape}.word(word); }
  std::string flag(const Instruction& instruction, std::string_view name) const;
  std::string absolute(const std::string& path) const;
  protocol::Strings command_of(const std::string& text) const;
  protocol::Strings paths_of(const Instruction& instruction) const;
  void set_variables(const Instruction& instruction);
  void set_health_check(const Instruction& instruction);

  void run(const Instruction& instruction);
  void give_documents(const Instruction& instruction, RunStep& step) const;
  RunStep::Mount mount_of(const std::string& options) const;
  void copy(const Instruction& instruction);
  Selection download(const Instruction& instruction, const std::string& url) const;

  const Surroundings& around_;
  State state_;
  protocol::StringMap variables_;  ///< As they were before the present instruction.
  bool has_own_command_ = false;
  std::vector<Step> steps_;
};

}  // namespace sandpool::images::dockerfile
