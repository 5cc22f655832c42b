#include "client/cli/parsing/parser.h"

#include "client/cli/output.h"
#include "core/manual.h"

namespace sandpool::cli {

Parser::Parser() {
  app_.set_version_flag("--version", "sandpool " SANDPOOL_VERSION);
  app_.require_subcommand(0, 1);
  app_.footer("Example:\n  sandpool run -- python3 -c 'print(6*7)'\n\nEach command has its own --help.");
  add_common(app_);
  manual::offer(app_, 1);

  add_running_commands();
  add_workspace_commands();
  add_listing_commands();
  add_interactive_commands();
  add_checkpoint_commands();
  add_template_commands();
  add_volume_commands();
  add_secret_commands();
  add_daemon_commands();
  completion_ = app_.add_subcommand("completion", "Print the completions for a shell");
  completion_->footer("Example:\n  source <(sandpool completion bash)");
  completion_->add_option("shell", options_.source, "bash, zsh or fish")
      ->required()
      ->check(CLI::IsMember({"bash", "zsh", "fish"}));
}

int Parser::run(std::vector<std::string> words) {
  try {
    parse(std::move(words));
    if (options_.json) StatusLine::never_show();
    if (options_.for_completion) return list_for_completion(options_);
    if (completion_->parsed()) return std::fputs(manual::completion(app_, options_.source).c_str(), stdout) < 0 ? 1 : 0;
    for (const auto& [command, action] : actions_) {
      if (command->parsed()) return action(options_);
    }
    std::fputs(app_.help().c_str(), stderr);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app_.exit(error);
    print_error({Code::bad_request, cat(error.what(), "; see --help")}, options_.json);
  } catch (const std::exception& exception) {
    print_error(to_error(exception), options_.json);
  }
  return kFailureExit;
}

// The guest's command is cut off before the parser sees it, which would split arguments that look like lists.
void Parser::parse(std::vector<std::string> words) {
  auto name = words.begin();
  while (name != words.end() && name->starts_with('-'))
    name += (*name == "--socket" || *name == "--tenant") && name + 1 != words.end() ? 2 : 1;
  std::vector<std::string_view> names;
  for (const CLI::App* command : app_.get_subcommands(nullptr)) names.emplace_back(command->get_name());
  if (name != words.end() && std::ranges::count(names, *name) == 0) {
    options_.json = std::ranges::count(words, "--json") > 0;
    throw Failure(Code::bad_request, cat("unknown command ", quote(*name), "; ", suggest(*name, names)));
  }
  const bool has_command = name != words.end() && (*name == "run" || *name == "exec" || *name == "shell");
  const auto dashes = has_command ? std::find(name, words.end(), "--") : words.end();
  const std::vector<std::string> tail(dashes, words.end());
  words.erase(dashes, words.end());
  std::ranges::reverse(words);
  app_.parse(words);
  if (!has_command) return;
  options_.argv = app_.remaining(true);
  if (!options_.argv.empty() && options_.argv[0].starts_with('-')) {
    std::vector<std::string> known;
    for (const CLI::Option* option : app_.get_subcommands().front()->get_options()) {
      for (const std::string& long_name : option->get_lnames()) known.push_back("--" + long_name);
    }
    const std::string wrong = options_.argv[0].substr(0, options_.argv[0].find('='));
    throw Failure(Code::bad_request,
                  cat("unknown option ", quote(wrong), "; ", suggest(wrong, {known.begin(), known.end()})));
  }
  options_.argv.insert(options_.argv.end(), tail.begin() + (options_.argv.empty() && !tail.empty() ? 1 : 0),
                       tail.end());
}

CLI::App& Parser::add(const char* name, int (*action)(const Options&), const char* purpose, const char* example,
                      CLI::App* group) {
  CLI::App& command = *(group != nullptr ? *group : app_).add_subcommand(name, purpose);
  command.footer(cat("Example:\n  ", example));
  add_common(command);
  actions_.emplace_back(&command, action);
  return command;
}

CLI::App& Parser::on_sandbox(const char* name, int (*action)(const Options&), const char* purpose,
                             const char* example) {
  CLI::App& command = add(name, action, purpose, example);
  command.add_option("sandbox", options_.sandbox, kSandboxHelp)->required();
  return command;
}

}  // namespace sandpool::cli
