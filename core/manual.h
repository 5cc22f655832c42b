// A program's man page and shell completions, made from the options that it declares so that they cannot go stale.
#pragma once

#include <CLI/CLI.hpp>
#include <cstdio>

#include "core/text.h"

namespace sandpool::manual {

struct Command {
  std::string words;  ///< Such as "sandpool template build".
  const CLI::App* app;

  std::vector<const CLI::App*> children() const { return app->get_subcommands(nullptr); }
  std::vector<const CLI::Option*> options() const {
    return app->get_options([](const CLI::Option* option) { return !option->get_group().empty(); });
  }
};

inline std::vector<Command> commands_of(const CLI::App& app) {
  std::vector<Command> commands{{app.get_name(), &app}};
  for (size_t i = 0; i < commands.size(); ++i) {
    for (const CLI::App* child : commands[i].children())
      commands.push_back({cat(commands[i].words, " ", child->get_name()), child});
  }
  std::ranges::sort(commands, {}, &Command::words);
  return commands;
}

inline std::vector<std::string> spellings(const CLI::Option& option) {
  std::vector<std::string> names;
  for (const std::string& name : option.get_snames()) names.push_back("-" + name);
  for (const std::string& name : option.get_lnames()) names.push_back("--" + name);
  return names;
}

/// One line of text.
inline std::string roff(std::string_view text) {
  std::string out = R"(\&)";
  for (const char letter : text) {
    const size_t special = std::string_view(R"(\-'`~)").find(letter);
    out += special == std::string_view::npos
               ? std::string(1, letter)
               : std::array{R"(\e)", R"(\-)", R"(\(aq)", R"(\(ga)", R"(\(ti)"}.at(special);
  }
  return out + "\n";
}

inline std::string man_page(const CLI::App& app, int section) {
  const std::string about = app.get_description();
  std::string page = cat(".TH ", app.get_name(), " ", section, " \"\" \"sandpool " SANDPOOL_VERSION "\"\n.nh\n.ad l\n",
                         ".SH NAME\n", app.get_name(), " \\- ", roff(about.substr(0, about.find('.'))));
  for (const Command& command : commands_of(app)) {
    page += command.app == &app ? ".SH DESCRIPTION\n" : cat(".SS ", roff(command.words));
    page += roff(command.app->get_description());
    for (const CLI::Option* option : command.options()) {
      const std::string name = option->nonpositional() ? join(spellings(*option), ", ") : option->get_name();
      if (command.app != &app && app.get_option_no_throw(option->get_name()) != nullptr) continue;
      const bool has_value = option->nonpositional() && option->get_expected_min() > 0;
      page += cat(".TP\n.B ", roff(has_value ? cat(name, " ", split(option->get_type_name(), ':')[0]) : name),
                  roff(option->get_description()));
    }
    const std::string footer = command.app->get_footer();
    for (const std::string_view line : split(footer, '\n')) page += line.empty() ? "" : ".PP\n" + roff(line);
  }
  return page +
         ".SH SEE ALSO\nThe manual is in /usr/share/doc/sandpool, or under the prefix that it was installed to.\n";
}

/// What a shell offers after a command's name, if that takes a sandbox.
inline constexpr const char* kListSandboxes = "sandpool ls --for-completion 2>/dev/null";

inline bool takes_sandbox(const Command& command) { return command.app->get_option_no_throw("sandbox") != nullptr; }

/// The arms of a `case` that bash and zsh read alike. They set `offers` for the command so far.
inline std::string offers_by_command(const CLI::App& app) {
  std::string arms;
  for (const Command& command : commands_of(app)) {
    std::vector<std::string> words;
    for (const CLI::App* child : command.children()) words.push_back(child->get_name());
    for (const CLI::Option* option : command.options())
      std::ranges::copy(spellings(*option), std::back_inserter(words));
    if (takes_sandbox(command)) words.push_back(cat("$(", kListSandboxes, ")"));
    arms += cat("      '", command.words, "') offers=(", join(words, " "), ") ;;\n");
  }
  return arms;
}

inline std::string fish_completion(const CLI::App& app) {
  const auto quoted = [](std::string_view text) { return cat("'", join(split(text, '\''), R"(\')"), "'"); };
  const std::string& name = app.get_name();
  std::vector<std::string> all;
  std::string rules;
  for (const Command& command : commands_of(app)) {
    all.push_back(quoted(command.words));
    const std::string start = cat("complete -c ", name, " -n '__", name, "_is_at ", command.words, "'");
    for (const CLI::App* child : command.children())
      rules += cat(start, " -f -a ", child->get_name(), " -d ", quoted(child->get_description()), "\n");
    if (takes_sandbox(command)) rules += cat(start, " -a '(", kListSandboxes, ")'\n");
    for (const CLI::Option* option : command.options()) {
      if (!option->nonpositional()) continue;
      rules += start;
      for (const std::string& letter : option->get_snames()) rules += " -s " + letter;
      for (const std::string& word : option->get_lnames()) rules += " -l " + word;
      rules += cat(option->get_expected_min() > 0 ? " -r" : "", " -d ", quoted(option->get_description()), "\n");
    }
  }
  return cat("function __", name, "_is_at\n  set -l so_far ", name, "\n  for word in (commandline -opc)[2..]\n",
             "    test \"$word\" = -- && return 1\n    contains -- \"$so_far $word\" ", join(all, " "),
             " && set so_far \"$so_far $word\"\n  end\n  test \"$so_far\" = \"$argv\"\nend\n", rules);
}

/// Options are offered after a dash, and commands or sandboxes where there are any. Otherwise the shell offers files.
inline std::string completion(const CLI::App& app, std::string_view shell) {
  if (shell == "fish") return fish_completion(app);
  const bool zsh = shell == "zsh";
  const std::string& name = app.get_name();
  std::string script =
      cat(zsh ? cat("#compdef ", name, "\n") : "", "_", name,
          "() {\n  local so_far='' word offers=() now=", zsh ? "$PREFIX" : "$2", "\n  for word in ", name, " ",
          zsh ? R"("${(@)words[2,CURRENT-1]}")" : R"("${COMP_WORDS[@]:1:COMP_CWORD-1}")", "; do\n");
  script += cat("    if [[ $word == -- ]]; then offers=(); break; fi\n    case $so_far$word in\n",
                offers_by_command(app), "      *) continue ;;\n    esac\n    so_far+=\"$word \"\n  done\n");
  if (zsh) {
    return cat(script, "  [[ $now == -* ]] || offers=(${offers:#-*})\n  compadd -- $offers || _files\n}\n",
               "if [[ $funcstack[1] == _", name, " ]]; then _", name, " \"$@\"; else compdef _", name, " ", name,
               "; fi\n");
  }
  return cat(script, R"(  COMPREPLY=()
  for word in "${offers[@]}"; do
    if [[ $word == "$now"* && ($now == -* || $word != -*) ]]; then COMPREPLY+=("$word"); fi
  done
}
complete -o default -F _)",
             name, " ", name, "\n");
}

/// Adds the hidden option `--generate=man|bash|zsh|fish`, which the installation uses.
inline void offer(CLI::App& app, int section) {
  const auto print = [&app, section](const std::string& what) {
    std::fputs((what == "man" ? man_page(app, section) : completion(app, what)).c_str(), stdout);
    throw CLI::Success();
  };
  app.add_option_function<std::string>("--generate", print)->group("");
}

}  // namespace sandpool::manual
