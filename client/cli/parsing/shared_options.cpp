// The options that several commands have.
#include "client/cli/parsing/parser.h"

namespace sandpool::cli {
namespace {

constexpr const char* kExitHelp =
    "The exit code is the command's own: 128 plus the signal if it was killed, 127 if it was not found.\n"
    "It is 125 if sandpool itself failed.";

}  // namespace

void Parser::add_wait(CLI::App& command) {
  command.add_option("--wait", options_.wait, "How long to wait for a free sandbox (default: 30s)")
      ->type_name("DURATION");
}

void Parser::add_start(CLI::App& command) {
  command.add_flag("--from-disk", options_.from_disk,
                   "Boot from the saved disk, and leave the saved memory and processes");
  add_wait(command);
}

void Parser::add_common(CLI::App& command) {
  command
      .add_option("--socket", options_.socket,
                  "The daemon's socket (default: $SANDPOOL_SOCKET, or where sandpoold listens by default)")
      ->type_name("PATH");
  command.add_option("--tenant", options_.tenant, "Act for this tenant; your uid must be in the daemon's proxy_uids")
      ->type_name("NAME");
  command.add_flag_callback(
      "--json", [this] { options_.json = true; }, "Print the result, or the error, as one line of JSON");
}

void Parser::add_labels(CLI::App& command, const char* help) {
  command.add_option("-l,--label", options_.labels, help)->type_name("NAME=VALUE")->allow_extra_args(false);
}

void Parser::add_user(CLI::App& command) {
  command.add_option("-u,--user", options_.user, "A name or uid in the sandbox (default: root)")->type_name("USER");
}

CLI::Option* Parser::add_texts(CLI::App& command, const char* name, std::vector<std::string>& texts, const char* help) {
  const auto keep = [&texts](const std::string& one) { texts.push_back(one); };
  return command.add_option_function<std::string>(name, keep, help)->trigger_on_parse();
}

void Parser::add_network(CLI::App& command, const char* help) {
  command.add_option("--network", options_.network, help)
      ->type_name("RULE,...")
      ->delimiter(',')
      ->allow_extra_args(false);
}

void Parser::add_sizes(CLI::App& command) {
  command.add_option("-m,--memory", options_.memory, "Its memory, such as 512M or 4G")->type_name("SIZE");
  command.add_option("--vcpus,--cpus", options_.vcpus, "Its processors")->type_name("N");
  command.add_option("--disk", options_.disk, "The room for what it writes")->type_name("SIZE");
}

std::array<CLI::Option*, 3> Parser::add_file_choices(CLI::App& command) {
  const auto add_patterns = [&](const char* name, std::vector<std::string>& patterns, const char* help) {
    return add_texts(command, name, patterns, help)->type_name("PATTERN");
  };
  return {
      command.add_flag("--ignored", options_.ignored, "The workspace also has the files that git ignores"),
      add_patterns("--include", options_.include, "It also has the ignored files that match this line of a .gitignore"),
      add_patterns("--exclude", options_.exclude, "It has no files that match this; .git leaves out the history")};
}

void Parser::add_lease(CLI::App& command) {
  command.add_option("-t,--template", options_.template_name, "The template (default: default)")->type_name("NAME");
  command.add_option("-c,--checkpoint", options_.checkpoint, "Start from this checkpoint instead")
      ->type_name("ID|NAME");
  command.add_option("--image", options_.image, "Or from this container image; its first use makes a template of it")
      ->type_name("REF");
  add_start(command);
  add_sizes(command);
  add_texts(command, "-v,--volume", options_.volumes, "Give it this volume; none leaves out those of its checkpoint")
      ->type_name("NAME:/PATH[:ro]");
  command.add_option("--ttl", options_.ttl, "When the sandbox is destroyed at the latest (default: 1h)")
      ->type_name("DURATION");
  add_labels(command, "A label, for ls");
  command.add_option("--name", options_.name, "A name to use instead of its id")->type_name("NAME");
  auto* folder = command.add_option("--workspace", options_.workspace,
                                    "Give it this folder as /workspace; what it changes there stays in the sandbox");
  command.add_flag("--read-only", options_.read_only, "The workspace cannot be changed")
      ->needs(folder->type_name("DIR"));
  for (CLI::Option* choice : add_file_choices(command)) choice->needs(folder);
  add_network(command,
              "What it may reach: example.com, '*.example.com:443', 'GET example.com/path', an address range, "
              "a set's name, public, or none (default: what its template allows, which is usually none)");
  command.add_option("--secret", options_.secrets, "Let it use this secret; none leaves out those of its checkpoint")
      ->type_name("NAME")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--bandwidth", options_.bandwidth, "The most that it may send, and receive, in a second")
      ->type_name("SIZE");
}

void Parser::add_context(CLI::App& command) {
  command.add_option("-e,--env", options_.env, "A variable; NAME alone passes on yours")
      ->type_name("NAME=VALUE")
      ->allow_extra_args(false);
  command.add_option("-w,--cwd", options_.cwd, "The working folder (default: the workspace, or the user's home)")
      ->type_name("DIR");
  add_user(command);
}

void Parser::add_command(CLI::App& command) {
  add_context(command);
  command.add_option("--timeout", options_.timeout, "Kill the command and all that it started after this long")
      ->type_name("DURATION");
  command.add_flag("-n,--no-stdin", options_.no_stdin, "Give the command no input, and leave yours unread");
  command.prefix_command();
  command.footer(cat("The command and its arguments come last, after --. No shell is involved.\n", kExitHelp, "\n\n",
                     command.get_footer()));
}

}  // namespace sandpool::cli
