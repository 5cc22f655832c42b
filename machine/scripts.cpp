#include "machine/scripts.h"

#include "core/text.h"

namespace sandpool::machine {
namespace {

Script shell_script(std::string_view key, const TemplateConfig& settings, const std::vector<std::string>& commands) {
  Script script{key, process_of(settings, {})};
  for (const std::string& text : commands) script.steps.push_back({"exec", {"/bin/sh", "-c", text}});
  return script;
}

}  // namespace

protocol::NewProcess process_of(const TemplateConfig& settings, protocol::Strings argv) {
  protocol::NewProcess new_process;
  new_process.argv = std::move(argv);
  new_process.env = settings.env;
  new_process.user = settings.user;
  if (!settings.cwd.empty()) new_process.cwd = settings.cwd;
  return new_process;
}

std::string title_of(const protocol::Strings& argv) {
  const bool script = argv.size() == 3 && argv[0] == "/bin/sh" && argv[1] == "-c";
  return quote(script ? std::string(trim(argv[2])) : join(argv, " "));
}

Script warmup_script(const TemplateConfig& settings) {
  Script script = shell_script("warmup", settings, settings.warmup);
  if (settings.python) script.steps.push_back({"run_code", {*settings.python}});
  return script;
}

Script prime_script(const TemplateConfig& settings, bool may_fail) {
  Script script = shell_script("prime", settings, settings.prime);
  script.may_fail = may_fail;
  if (!settings.python) return script;
  for (const std::string& code : settings.python_prime) script.steps.push_back({"run_code", {code}});
  return script;
}

Script rehearsal_script(const TemplateConfig& settings, const std::vector<std::string>& commands, bool afresh) {
  Script script = shell_script("prime", settings, commands);
  script.may_fail = true;
  if (settings.python) {
    if (!settings.python_prime.empty()) script.steps.push_back({"run_code", {"print(1)"}});
  } else if (!settings.after_copy) {  // which would outdate the standby in each copy
    // The commands before it have outdated any earlier standby, so it runs even if the script is cut short.
    script.steps.push_back({.op = "rehearse_code", .argv = {"print(1)"}, .reset = afresh, .optional = false});
  }
  return script;
}

Script after_copy_script(const AfterCopy& command) {
  return {"after_copy",
          process_of({.env = command.env, .cwd = command.cwd, .user = command.user}, {}),
          {{"exec", command.argv}}};
}

}  // namespace sandpool::machine
