// The commands for what outlives a sandbox: checkpoints, templates, volumes and secrets.
#include "client/cli/parsing/parser.h"

namespace sandpool::cli {

void Parser::add_checkpoint_commands() {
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
  add("rm", remove_checkpoints, "Delete checkpoints; those that came from them stay whole", "sandpool rm before-tests")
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
  up.add_option("--max", options_.max, "The most at once (default: as for the checkpoint's template)")->type_name("N");
}

void Parser::add_template_commands() {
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

void Parser::add_volume_commands() {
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

void Parser::add_secret_commands() {
  CLI::App* secrets = app_.add_subcommand("secret", "Add, list and delete secrets")->require_subcommand(1);
  CLI::App& create =
      add("add", add_secret, "Add a key that sandboxes can use but not read, or change one; its value comes on stdin",
          "printenv API_KEY | sandpool secret add API_KEY --host api.example.com", secrets);
  create.add_option("name", options_.name, "The variable that holds its placeholder in a sandbox")->required();
  create.add_option("value", options_.targets)->group("");  // so that the error does not show it
  create.add_option("--host", options_.hosts, "Requests to this host get it (default: as before, for a change)")
      ->type_name("[http://]HOST[:PORT]")
      ->delimiter(',')
      ->allow_extra_args(false);
  add("ls", list_secrets, "List your secrets, without their values", "sandpool secret ls", secrets);
  add("rm", remove_secrets, "Delete secrets; running sandboxes lose them at once", "sandpool secret rm API_KEY",
      secrets)
      .add_option("secret", options_.targets, "One or more names")
      ->required();
}

}  // namespace sandpool::cli
