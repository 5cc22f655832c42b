// sandpool: the command line's options and help.
#include <CLI/CLI.hpp>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "core/manual.h"
#include "core/text.h"

namespace sandpool::cli {
namespace {

constexpr const char* kExitHelp =
    "The exit code is the command's own: 128 plus the signal if it was killed, 127 if it was not found.\n"
    "It is 125 if sandpool itself failed.";

constexpr const char* kSandboxHelp = "Its name, its id, or a start of its id that no other has";

class Parser {
 public:
  Parser() {
    app_.set_version_flag("--version", "sandpool " SANDPOOL_VERSION);
    app_.require_subcommand(0, 1);
    app_.footer("Example:\n  sandpool run -- python3 -c 'print(6*7)'\n\nEach command has its own --help.");
    add_common(app_);
    manual::offer(app_, 1);

    CLI::App& once = add("run", cli::run, "Run a command in a fresh sandbox, then destroy it",
                         "sandpool run --timeout 10s -- python3 -c 'print(6*7)'");
    add_lease(once);
    add_command(once);

    CLI::App& take =
        add("acquire", acquire, "Take a sandbox and print its id; it lives until released or its time to live ends",
            "box=$(sandpool acquire --ttl 10m -e MODE=fast)");
    add_lease(take);
    add_context(take);
    take.add_option("--idempotency-key", options_.idempotency_key, "A repeat with this key gives the same sandbox")
        ->type_name("KEY");

    CLI::App& inside =
        add("exec", exec, "Run a command in a sandbox", "echo 'print(1)' | sandpool exec $box -- python3 -");
    inside.add_option("sandbox", options_.sandbox, kSandboxHelp)->required();
    add_command(inside);
    auto* detach = inside.add_flag("-d,--detach", options_.detach,
                                   "Leave it running in the background, and print its id for ps, logs and kill");
    inside.add_flag("-t,--tty", options_.terminal, "Run it on a terminal, as shell does")->excludes(detach);
    inside.add_flag("-i,--interactive")->description("Pass your input on, which is the default");

    CLI::App& files = add("cp", copy, "Copy a file or folder into or out of a sandbox",
                          "sandpool cp ./project $box:/work\n  sandpool cp $box:/work/result.csv .");
    files.add_option("source", options_.source, "PATH, SANDBOX:PATH, or - for stdin")->required();
    files
        .add_option("destination", options_.destination, "Likewise; a folder that exists receives the source inside it")
        ->required();
    add_user(files);

    add_workspace_commands();
    add_listing_commands();
    add_interactive_commands();
    add_checkpoint_commands();
    add_template_commands();
    add_volume_commands();
    CLI::App& figures =
        add("stats", stats, "Show each template's pool, latencies and memory", "sandpool stats --watch");
    auto* watch =
        figures.add_flag("--watch", options_.watch, "Show them live, with their recent history, until interrupted");
    figures.add_option("--interval", options_.interval, "Between updates (default: 1s)")
        ->type_name("DURATION")
        ->needs(watch);
    figures.add_option("--count", options_.count, "Stop after this many updates")
        ->type_name("N")
        ->check(CLI::PositiveNumber)
        ->needs(watch);
    figures.add_flag("--prometheus", options_.prometheus, "Print them in Prometheus's text format")->excludes(watch);
    CLI::App& checks = add("doctor", doctor,
                           "Check what this host offers, and say how to mend what it lacks; exits with 1 on a problem",
                           "sandpool doctor");
    checks.add_option("--config", options_.config, "The daemon's configuration, if it is not in the default place")
        ->type_name("FILE");
    checks.add_option("--backend", options_.backend, "The daemon's --backend, if it is given one")->type_name("NAME");
    add("health", health, "Exit with 0 if the daemon is ready to hand out sandboxes, or with 1 and the reason",
        "sandpool health");
    CLI::App& out = add("drain", drain, "Have the daemon hand out no more sandboxes; those that it has go on",
                        "sandpool drain --wait 30m");
    auto* wait = out.add_option("--wait", options_.wait, "Wait this long for them to end; exits with 1 if any is left");
    out.add_flag("--undo", options_.undo, "Hand them out again")->excludes(wait->type_name("DURATION"));
    add("upgrade", upgrade, "Have the daemon hand over to the release that is installed now; its sandboxes go on",
        "sandpool upgrade");
    add("shutdown", shut_down, "Stop the daemon as SIGTERM does, which moves detached sandboxes to disk",
        "sandpool shutdown");
    completion_ = app_.add_subcommand("completion", "Print the completions for a shell");
    completion_->footer("Example:\n  source <(sandpool completion bash)");
    completion_->add_option("shell", options_.source, "bash, zsh or fish")
        ->required()
        ->check(CLI::IsMember({"bash", "zsh", "fish"}));
  }

  int run(std::vector<std::string> words) {
    try {
      parse(std::move(words));
      if (options_.json) StatusLine::never_show();
      if (options_.for_completion) return list_for_completion(options_);
      if (completion_->parsed())
        return std::fputs(manual::completion(app_, options_.source).c_str(), stdout) < 0 ? 1 : 0;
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

 private:
  // The guest's command is cut off before the parser sees it, which would split arguments that look like lists.
  void parse(std::vector<std::string> words) {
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

  CLI::App& add(const char* name, int (*action)(const Options&), const char* purpose, const char* example,
                CLI::App* group = nullptr) {
    CLI::App& command = *(group != nullptr ? *group : app_).add_subcommand(name, purpose);
    command.footer(cat("Example:\n  ", example));
    add_common(command);
    actions_.emplace_back(&command, action);
    return command;
  }

  CLI::App& on_sandbox(const char* name, int (*action)(const Options&), const char* purpose, const char* example) {
    CLI::App& command = add(name, action, purpose, example);
    command.add_option("sandbox", options_.sandbox, kSandboxHelp)->required();
    return command;
  }

  void add_workspace_commands() {
    on_sandbox("diff", diff, "Print the changes in a sandbox's workspace, as a patch", "sandpool diff $box | git apply")
        .add_flag("--ignored", options_.ignored, "Also the files that git ignores");

    CLI::App& home =
        on_sandbox("fetch", fetch, "Bring a sandbox's commits into your repository, and print their branch",
                   "git log -p HEAD..$(sandpool fetch $box)");
    FetchOptions& how = options_.fetch;
    home.add_option("revision", how.revision, "The last commit to bring, or its branch in the sandbox (default: HEAD)");
    home.add_option("-b,--branch", how.branch, "The branch to make or move (default: sandpool/ and the sandbox's name)")
        ->type_name("NAME");
    home.add_option("-C,--repository", how.repository, "Your repository (default: the one you are in)")
        ->type_name("DIR");
    home.add_option("-w,--cwd", how.cwd, "The repository in the sandbox (default: its workspace)")->type_name("DIR");
    home.add_flag("-f,--force", how.force, "Replace the branch even if it has commits that the sandbox lacks");

    CLI::App& fresh =
        on_sandbox("sync", sync_folder, "Bring a sandbox's workspace up to date; what it has installed stays",
                   "git pull && sandpool sync $box");
    fresh.add_option("folder", options_.workspace, "Your folder (default: this one)");
    fresh.add_flag("-f,--force", options_.force, "Overwrite files that the sandbox has changed too");
    add_file_choices(fresh);
  }

  void add_listing_commands() {
    CLI::App& ls = add("ls", list, "List your sandboxes", "sandpool ls --label job=review");
    CLI::App& ps = add("ps", list, "List your sandboxes, or the background processes in one", "sandpool ps $box");
    ps.add_option("sandbox", options_.sandbox, kSandboxHelp);
    for (CLI::App* command : {&ls, &ps}) {
      add_labels(*command, "Only the sandboxes with this label");
      command->add_flag("-q,--quiet", options_.quiet, "Print only their ids");
      command->add_flag("-a,--all")->description("Also those that are paused, which is the default");
    }
    ls.add_flag("--for-completion", options_.for_completion)->group("");
    on_sandbox("inspect", inspect, "Print all that is known of a sandbox, as JSON", "sandpool inspect $box");

    CLI::App& output = on_sandbox("logs", logs, "Print the latest output of a sandbox's background processes",
                                  "sandpool logs $box p-1 --follow");
    output.add_option("process", options_.targets, "Ids from ps (default: all)");
    output.add_flag("-f,--follow", options_.watch, "Go on printing until they end")
        ->excludes(output.get_option("--json"));

    CLI::App& end = add("kill", kill_target, "Destroy sandboxes, or signal background processes in one",
                        "sandpool kill $box\n  sandpool kill $box p-1 --signal TERM");
    end.add_option("sandbox", options_.targets, "Sandboxes, or one sandbox and then ids from ps")->required();
    end.add_option("-s,--signal", options_.signal, "For the processes (default: KILL)")->type_name("NAME");

    CLI::App& give_back = add("release", release, "Destroy sandboxes", "sandpool release $box");
    give_back.add_option("sandbox", options_.targets, "One or more names or ids");
    give_back.add_flag("-a,--all", options_.all, "All of yours, even those that a running program holds");
    add_labels(give_back, "With --all, only those with this label");
  }

  void add_interactive_commands() {
    CLI::App& login = add("shell", shell, "Open a terminal in a sandbox; ~. at the start of a line hangs up",
                          "sandpool shell $box\n  sandpool shell $box -- top");
    login.add_option("sandbox", options_.sandbox, "Its name or id (default: a fresh one, for this shell)");
    add_lease(login);
    add_context(login);

    CLI::App& python = on_sandbox(
        "code", code, "Run code in a sandbox's interpreter, which keeps its state; exits with 1 if it raises",
        "sandpool code $box 'x = 6'\n  sandpool code $box 'x * 7'");
    python.add_option("code", options_.source, "The code, or - for stdin")->required();
    add_context(python);
    python.add_option("--timeout", options_.timeout, "Interrupt the code after this long")->type_name("DURATION");
    python.add_option("--language", options_.interpreter.language, "python (the default), bash or javascript")
        ->type_name("NAME");
    python
        .add_option("--interpreter", options_.interpreter.interpreter,
                    "One with a state of its own; it is made at first use")
        ->type_name("NAME");
    python.add_flag("--reset", options_.reset, "Start a new interpreter first");
    python.add_option("--save", options_.destination, "Write charts and other images to this folder")->type_name("DIR");

    CLI::App& port =
        on_sandbox("forward", forward,
                   "Print an address on this host that leads to a sandbox's port, and serve it until interrupted",
                   "sandpool forward $box 8000 8080");
    port.add_option("port", options_.source, "The port in the sandbox")->required();
    port.add_option("local", options_.destination,
                    "A port on 127.0.0.1, or a Unix socket's path (default: any free port)");

    CLI::App& changes = on_sandbox("watch", watch, "Print each change to the files in a sandbox's folder",
                                   "sandpool watch $box /work -r");
    changes.add_option("folder", options_.source, "Its path in the sandbox")->required();
    changes.add_flag("-r,--recursive", options_.recursive, "Also in the folders below it");
    changes.add_option("--count", options_.count, "Stop after this many changes")
        ->type_name("N")
        ->check(CLI::PositiveNumber);
    add_user(changes);
  }

  void add_checkpoint_commands() {
    const auto add_checkpoint = [&](CLI::App& command) {
      command.add_option("checkpoint", options_.checkpoint, "Its id or name")->required();
    };
    const auto add_naming = [&](CLI::App& command) {
      command.add_option("--name", options_.name, "A name to use instead of its id")->type_name("NAME");
      add_labels(command, "A label, for checkpoints");
    };

    add_naming(on_sandbox("checkpoint", checkpoint, "Save a sandbox's memory, processes and disk, and print the id",
                          "sandpool checkpoint $box --name before-tests"));
    CLI::App& tree = add("checkpoints", list_checkpoints,
                         "List your checkpoints as a tree; an arrow marks the only child of the line above",
                         "sandpool checkpoints --sandbox $box");
    tree.add_option("--sandbox", options_.sandbox, "Only those taken of this sandbox")->type_name("ID");
    add_labels(tree, "Only those with this label");
    CLI::App& back =
        on_sandbox("restore", restore, "Roll a sandbox back to a checkpoint", "sandpool restore $box before-tests");
    add_checkpoint(back);
    add_start(back);
    CLI::App& copies = on_sandbox("fork", fork_sandbox, "Make running copies of a sandbox, and print their ids",
                                  "sandpool fork $box --count 8");
    copies.add_option("-n,--count", options_.count, "How many (default: 1)")->type_name("N");
    add_wait(copies);
    on_sandbox("pause", pause_sandbox, "Stop a sandbox's processes until it is resumed or used", "sandpool pause $box");
    add_start(on_sandbox("resume", resume_sandbox, "Let a paused sandbox go on", "sandpool resume $box"));
    add("rm", remove_checkpoints, "Delete checkpoints; those that came from them stay whole",
        "sandpool rm before-tests")
        .add_option("checkpoint", options_.targets, "One or more ids or names")
        ->required();

    CLI::App& out = add("export", export_checkpoint, "Write a checkpoint and all that it needs to one file",
                        "sandpool export before-tests state.tar.zst");
    add_checkpoint(out);
    out.add_option("file", options_.destination, "A path, or - for stdout")->required();
    CLI::App& in = add("import", import_checkpoint, "Add an exported checkpoint that you trust, and print its new id",
                       "sandpool import state.tar.zst");
    in.add_option("file", options_.source, "A path, or - for stdin")->required();
    add_naming(in);

    CLI::App& up = add("promote", promote, "Make a checkpoint a template with a warm pool",
                       "sandpool promote deps-installed my-project --warm 4");
    add_checkpoint(up);
    up.add_option("template", options_.template_name, "The new template's name")->required();
    up.add_option("--warm", options_.warm, "Sandboxes to keep ready (default: 2)")->type_name("N");
    up.add_option("--max", options_.max, "The most at once (default: as for the checkpoint's template)")
        ->type_name("N");
  }

  void add_template_commands() {
    CLI::App* templates = app_.add_subcommand("template", "Build, list and delete templates")->require_subcommand(1);
    CLI::App& build =
        add("build", build_template,
            "Build a template, or a new version of it, from a Dockerfile or a TOML file, and print its name",
            "sandpool template build Dockerfile --network public\n  sandpool template build app.toml", templates);
    build.add_option("file", options_.source,
                     "The file, or a folder with template.toml or Dockerfile in it (default: this folder)");
    build
        .add_option("--name", options_.name,
                    "Its name (default: the file's `name`, or else the file's own or its folder's)")
        ->type_name("NAME");
    add_texts(build, "--build-arg", options_.build_args, "A value for an ARG; NAME alone passes on yours")
        ->type_name("NAME=VALUE");
    build.add_option("--target", options_.target, "The Dockerfile's stage to build (default: the last)")
        ->type_name("NAME");
    build.add_option("--context", options_.context, "The folder that the Dockerfile copies from (default: its own)")
        ->type_name("DIR");
    add_network(build, "What the Dockerfile's steps may reach, such as example.com or public (default: nothing)");
    build.add_flag_callback(
        "--service", [this] { options_.service = true; },
        "Have its ENTRYPOINT and CMD running in each sandbox, as is the default with a HEALTHCHECK");
    build.add_flag_callback(
        "--no-service", [this] { options_.service = false; }, "Do not start them");
    build.add_option("--warm", options_.warm, "Sandboxes to keep ready at all times (default: 2 while it is in use)")
        ->type_name("N");
    add_sizes(build);
    build.add_flag("--no-cache", options_.reset, "Run every step again");
    build.add_flag("-q,--quiet", options_.quiet, "Show no progress");
    add("ls", list_templates, "List the templates that you can use", "sandpool template ls", templates);
    add("rm", remove_templates, "Delete templates that you built or promoted; their leased sandboxes go on",
        "sandpool template rm my-project", templates)
        .add_option("template", options_.targets, "One or more names")
        ->required();
  }

  void add_volume_commands() {
    CLI::App* volumes = app_.add_subcommand("volume", "Make, list and delete volumes")->require_subcommand(1);
    CLI::App& create =
        add("create", create_volume, "Make a folder that outlives sandboxes, and print its name",
            "sandpool volume create data --from ./data\n  sandpool run -v data:/data:ro -- ls /data", volumes);
    create.add_option("name", options_.name, "Its name")->required();
    create.add_option("--from", options_.source, "It starts as a copy of this folder")->type_name("DIR");
    create.add_option("--size", options_.disk, "The most that it can hold (default: 8G, or twice its files)")
        ->type_name("SIZE");
    add("ls", list_volumes, "List your volumes", "sandpool volume ls", volumes);
    add("rm", remove_volumes, "Delete volumes that no sandbox has", "sandpool volume rm data", volumes)
        .add_option("volume", options_.targets, "One or more names")
        ->required();
  }

  void add_wait(CLI::App& command) {
    command.add_option("--wait", options_.wait, "How long to wait for a free sandbox (default: 30s)")
        ->type_name("DURATION");
  }

  void add_start(CLI::App& command) {
    command.add_flag("--from-disk", options_.from_disk,
                     "Boot from the saved disk, and leave the saved memory and processes");
    add_wait(command);
  }

  void add_common(CLI::App& command) {
    command
        .add_option("--socket", options_.socket,
                    "The daemon's socket (default: $SANDPOOL_SOCKET, or where sandpoold listens by default)")
        ->type_name("PATH");
    command.add_option("--tenant", options_.tenant, "Act for this tenant; your uid must be in the daemon's proxy_uids")
        ->type_name("NAME");
    command.add_flag_callback(
        "--json", [this] { options_.json = true; }, "Print the result, or the error, as one line of JSON");
  }

  void add_labels(CLI::App& command, const char* help) {
    command.add_option("-l,--label", options_.labels, help)->type_name("NAME=VALUE")->allow_extra_args(false);
  }

  void add_user(CLI::App& command) {
    command.add_option("-u,--user", options_.user, "A name or uid in the sandbox (default: root)")->type_name("USER");
  }

  /// An option that may be repeated. CLI11's own would take a value in brackets for a list.
  static CLI::Option* add_texts(CLI::App& command, const char* name, std::vector<std::string>& texts,
                                const char* help) {
    const auto keep = [&texts](const std::string& one) { texts.push_back(one); };
    return command.add_option_function<std::string>(name, keep, help)->trigger_on_parse();
  }

  void add_network(CLI::App& command, const char* help) {
    command.add_option("--network", options_.network, help)
        ->type_name("RULE,...")
        ->delimiter(',')
        ->allow_extra_args(false);
  }

  void add_sizes(CLI::App& command) {
    command.add_option("-m,--memory", options_.memory, "Its memory, such as 512M or 4G")->type_name("SIZE");
    command.add_option("--vcpus,--cpus", options_.vcpus, "Its processors")->type_name("N");
    command.add_option("--disk", options_.disk, "The room for what it writes")->type_name("SIZE");
  }

  std::array<CLI::Option*, 3> add_file_choices(CLI::App& command) {
    const auto add_patterns = [&](const char* name, std::vector<std::string>& patterns, const char* help) {
      return add_texts(command, name, patterns, help)->type_name("PATTERN");
    };
    return {
        command.add_flag("--ignored", options_.ignored, "The workspace also has the files that git ignores"),
        add_patterns("--include", options_.include,
                     "It also has the ignored files that match this line of a .gitignore"),
        add_patterns("--exclude", options_.exclude, "It has no files that match this; .git leaves out the history")};
  }

  void add_lease(CLI::App& command) {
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
                "What it may reach: example.com, '*.example.com:443', an address range, a set's name, public, or "
                "none (default: what "
                "its template allows, which is usually none)");
  }

  void add_context(CLI::App& command) {
    command.add_option("-e,--env", options_.env, "A variable; NAME alone passes on yours")
        ->type_name("NAME=VALUE")
        ->allow_extra_args(false);
    command.add_option("-w,--cwd", options_.cwd, "The working folder (default: the workspace, or the user's home)")
        ->type_name("DIR");
    add_user(command);
  }

  void add_command(CLI::App& command) {
    add_context(command);
    command.add_option("--timeout", options_.timeout, "Kill the command and all that it started after this long")
        ->type_name("DURATION");
    command.add_flag("-n,--no-stdin", options_.no_stdin, "Give the command no input, and leave yours unread");
    command.prefix_command();
    command.footer(cat("The command and its arguments come last, after --. No shell is involved.\n", kExitHelp, "\n\n",
                       command.get_footer()));
  }

  Options options_;
  CLI::App app_{"Runs commands in the microVMs of a sandpoold.", "sandpool"};
  CLI::App* completion_ = nullptr;
  std::vector<std::pair<CLI::App*, int (*)(const Options&)>> actions_;
};

}  // namespace
}  // namespace sandpool::cli

int main(int argc, char** argv) {
  sandpool::fill_standard_fds();
  try {
    return sandpool::cli::Parser().run({argv + 1, argv + argc});
  } catch (const std::exception& exception) {
    std::fprintf(stderr, "sandpool: %s\n", exception.what());
    return sandpool::cli::kFailureExit;
  }
}
