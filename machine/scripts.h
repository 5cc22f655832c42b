// The commands that sandpool itself runs in a guest to get it ready. This only lists them; a Machine runs them.
#pragma once

#include "config/config.h"
#include "protocol/ops/commands.h"

namespace sandpool::machine {

struct Script {
  struct Step {
    std::string op;
    protocol::Strings argv;  ///< For Python, only the code.
    bool reset = false;
    bool optional = true;  ///< It is left out if the script is cut short.
  };

  std::string_view key;              ///< The template's key that it comes from, for errors.
  protocol::NewProcess new_process;  ///< The variables, user and folder of every step.
  std::vector<Step> steps;
  bool may_fail = false;
};

/// With the template's variables, user and folder.
protocol::NewProcess process_of(const TemplateConfig& settings, protocol::Strings argv);
/// A command as a user wrote it, for messages.
std::string title_of(const protocol::Strings& argv);

// These two have the template's shell commands, and then its Python.
Script warmup_script(const TemplateConfig& settings);
Script prime_script(const TemplateConfig& settings, bool may_fail);
/// The commands that a fork runs before it is warm, or its server before it is forked, and then a rehearsal for
/// `run_code` that leaves an interpreter standing by. Any of them may fail. `afresh` replaces an earlier standby.
Script rehearsal_script(const TemplateConfig& settings, const std::vector<std::string>& commands, bool afresh);
Script after_copy_script(const AfterCopy& command);

}  // namespace sandpool::machine
