// The commands that work with a running sandbox.
#include "client/cli/parsing/parser.h"

namespace sandpool::cli {

void Parser::add_running_commands() {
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
  files.add_option("destination", options_.destination, "Likewise; a folder that exists receives the source inside it")
      ->required();
  add_user(files);
}

void Parser::add_workspace_commands() {
  on_sandbox("diff", diff, "Print the changes in a sandbox's workspace, as a patch", "sandpool diff $box | git apply")
      .add_flag("--ignored", options_.ignored, "Also the files that git ignores");

  CLI::App& home = on_sandbox("fetch", fetch, "Bring a sandbox's commits into your repository, and print their branch",
                              "git log -p HEAD..$(sandpool fetch $box)");
  FetchOptions& how = options_.fetch;
  home.add_option("revision", how.revision, "The last commit to bring, or its branch in the sandbox (default: HEAD)");
  home.add_option("-b,--branch", how.branch, "The branch to make or move (default: sandpool/ and the sandbox's name)")
      ->type_name("NAME");
  home.add_option("-C,--repository", how.repository, "Your repository (default: the one you are in)")->type_name("DIR");
  home.add_option("-w,--cwd", how.cwd, "The repository in the sandbox (default: its workspace)")->type_name("DIR");
  home.add_flag("-f,--force", how.force, "Replace the branch even if it has commits that the sandbox lacks");

  CLI::App& fresh =
      on_sandbox("sync", sync_folder, "Bring a sandbox's workspace up to date; what it has installed stays",
                 "git pull && sandpool sync $box");
  fresh.add_option("folder", options_.workspace, "Your folder (default: this one)");
  fresh.add_flag("-f,--force", options_.force, "Overwrite files that the sandbox has changed too");
  add_file_choices(fresh);
}

void Parser::add_listing_commands() {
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

void Parser::add_interactive_commands() {
  CLI::App& login = add("shell", shell, "Open a terminal in a sandbox; ~. at the start of a line hangs up",
                        "sandpool shell $box\n  sandpool shell $box -- top");
  login.add_option("sandbox", options_.sandbox, "Its name or id (default: a fresh one, for this shell)");
  add_lease(login);
  add_context(login);

  CLI::App& python =
      on_sandbox("code", code, "Run code in a sandbox's interpreter, which keeps its state; exits with 1 if it raises",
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

  CLI::App& link =
      on_sandbox("preview", preview, "Print a URL at which the gateway serves a sandbox's port, or list those",
                 "sandpool preview $box 8000\n  sandpool preview $box 8000 --revoke");
  link.add_option("port", options_.source, "The port in the sandbox; with --revoke, also one URL (default: all)");
  auto* revoke = link.add_flag("--revoke", options_.undo, "Close the URLs instead");
  link.add_flag("--public", options_.is_public, "It needs no token")->excludes(revoke);
  link.add_option("--ttl", options_.ttl, "How long it works (default: 1h)")->type_name("DURATION")->excludes(revoke);

  CLI::App& changes = on_sandbox("watch", watch, "Print each change to the files in a sandbox's folder",
                                 "sandpool watch $box /work -r");
  changes.add_option("folder", options_.source, "Its path in the sandbox")->required();
  changes.add_flag("-r,--recursive", options_.recursive, "Also in the folders below it");
  changes.add_option("--count", options_.count, "Stop after this many changes")
      ->type_name("N")
      ->check(CLI::PositiveNumber);
  add_user(changes);
}

}  // namespace sandpool::cli
