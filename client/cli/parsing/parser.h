// The command line's commands, options and help.
#pragma once

#include <CLI/CLI.hpp>

#include "client/cli/commands.h"
#include "core/text.h"

namespace sandpool::cli {

class Parser {
 public:
  Parser();
  /// Gives the exit code.
  int run(std::vector<std::string> words);

 private:
  static constexpr const char* kSandboxHelp = "Its name, its id, or a start of its id that no other has";

  void parse(std::vector<std::string> words);
  CLI::App& add(const char* name, int (*action)(const Options&), const char* purpose, const char* example,
                CLI::App* group = nullptr);
  CLI::App& on_sandbox(const char* name, int (*action)(const Options&), const char* purpose, const char* example);

  // sandbox_commands.cpp
  void add_running_commands();
  void add_workspace_commands();
  void add_listing_commands();
  void add_interactive_commands();

  // stored_commands.cpp
  void add_checkpoint_commands();
  void add_template_commands();
  void add_volume_commands();
  void add_secret_commands();

  // daemon_commands.cpp
  void add_daemon_commands();

  // shared_options.cpp
  void add_wait(CLI::App& command);
  void add_start(CLI::App& command);
  void add_common(CLI::App& command);
  void add_labels(CLI::App& command, const char* help);
  void add_user(CLI::App& command);
  /// An option that may be repeated. CLI11's own would take a value in brackets for a list.
  static CLI::Option* add_texts(CLI::App& command, const char* name, std::vector<std::string>& texts, const char* help);
  void add_network(CLI::App& command, const char* help);
  void add_sizes(CLI::App& command);
  std::array<CLI::Option*, 3> add_file_choices(CLI::App& command);
  void add_lease(CLI::App& command);
  void add_context(CLI::App& command);
  void add_command(CLI::App& command);

  Options options_;
  CLI::App app_{"Runs commands in the microVMs of a sandpoold.", "sandpool"};
  CLI::App* completion_ = nullptr;
  std::vector<std::pair<CLI::App*, int (*)(const Options&)>> actions_;
};

}  // namespace sandpool::cli
